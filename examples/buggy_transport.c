/* A transport with a deliberate bug, which docs/scenarios.md finds with `mpool explore`.
 *
 * It keeps its regions in a doubly linked list, and pins nothing. `reg` forgets one of the two links, so `dereg`
 * crashes unless the newest region goes first. Compile with -DFIXED for the correct version.
 */
#include <btl.h>
#include <errno.h>
#include <stdlib.h>

struct region { struct region *newer, *older; };
struct adapter { btl_device device; const btl_device *devices[1]; struct region *newest; };

static int reg(void *context, const btl_request *request, btl_key *key) {
    (void)request;
    struct adapter *adapter = context;
    struct region *region = calloc(1, sizeof *region);
    if (!region) return -ENOMEM;
    region->older = adapter->newest;
#ifdef FIXED
    if (region->older) region->older->newer = region;
#endif
    adapter->newest = region;
    key->handle = (uintptr_t)region;
    return 0;
}

static int dereg(void *context, const btl_key *key) {
    struct adapter *adapter = context;
    struct region *region = (struct region *)(uintptr_t)key->handle;
    if (region == adapter->newest) adapter->newest = region->older;
    else region->newer->older = region->older;
    if (region->older) region->older->newer = region->newer;
    free(region);
    return 0;
}

static int open_adapter(const char *options, void **state, const btl_device *const **devices, size_t *count) {
    (void)options;
    struct adapter *adapter = calloc(1, sizeof *adapter);
    if (!adapter) return -ENOMEM;
    adapter->device = (btl_device){sizeof(btl_device), .name = "0", .context = adapter, .active_ports = 1};
    adapter->devices[0] = &adapter->device;
    *state = adapter;
    *devices = adapter->devices;
    *count = 1;
    return 0;
}

static int close_adapter(void *state) {
    free(state);
    return 0;
}

const btl_component btl_component_v1 = {sizeof(btl_component), "buggy", open_adapter, reg, dereg, close_adapter};
