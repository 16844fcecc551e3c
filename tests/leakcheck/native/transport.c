/* The least of transports: one device that locks pages. */
#include <btl.h>
#include <errno.h>
#include <sys/mman.h>

static const btl_device device = {sizeof device, "0", .active_ports = 1, .flags = BTL_NO_OVERLAP};
static const btl_device *const all[] = {&device};

static int open_all(const char *options, void **state, const btl_device *const **devices, size_t *count) {
    *devices = all;
    *count = 1;
    return 0;
}

static int lock(void *context, const btl_request *request, btl_key *key) {
    *key = (btl_key){(uint64_t)request->address, request->nbytes};
    return mlock(request->address, request->nbytes) ? -errno : 0;
}

static int unlock(void *context, const btl_key *key) {
    munlock((void *)key->local, key->remote);
    return 0;
}

static int close_all(void *state) { return 0; }

const btl_component btl_component_v1 = {sizeof(btl_component), "locks", open_all, lock, unlock, close_all};
