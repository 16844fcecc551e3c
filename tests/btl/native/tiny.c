/* The smallest transport. test_library.py defines the macros in capitals, and spoils one at a time. */
#include <btl.h>
static struct { btl_device known; long later; } device = {
    {DEVICE_SIZE, DEVICE_NAME, 0, 1, FLAGS, .max_regions = 7}, -1};
static const btl_device *const list[] = {&device.known};
static int op(const char *o, void **s, const btl_device *const **d, size_t *n) {
    *d = LIST;
    *n = 1;
    return 0;
}
static int reg(void *c, const btl_request *r, btl_key *k) {
    *k = (btl_key){r->struct_size == sizeof *r, r->access, r->memory * 100 + r->memory_id};
    return 0;
}
static int dereg(void *c, const btl_key *k) { return 0; }
static int cl(void *s) { return 0; }
const btl_component SYMBOL = {SIZE, "tiny", op, reg, DEREG, cl};
