#include "cases.h"
#include <infiniband/verbs.h>

int main(int argc, char **argv) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && *devices);
    struct ibv_context *device = ibv_open_device(*devices);
    struct ibv_pd *domain = ibv_alloc_pd(device);
    char *memory = IS("freed") ? malloc(SIZE) : pages(SIZE);
    struct ibv_mr *region = ibv_reg_mr(domain, memory, SIZE, IBV_ACCESS_LOCAL_WRITE); // @made
    CHECK(region);
    if (IS("leak")) return 0;
    if (IS("unmapped")) munmap(memory, SIZE); // @unmapped
    if (IS("freed")) free(memory); // @freed
    if (IS("closed")) return !ibv_dealloc_pd(domain); // @closed
    if (IS("device-closed")) return ibv_close_device(device); // @device-closed
    CHECK(!ibv_dereg_mr(region)); // @released
    if (IS("twice")) ibv_dereg_mr(region); // @twice
    /* The function behind the macro, which calls ibv_reg_mr_iova2 in turn. */
    if (IS("inner-call")) return !(ibv_reg_mr)(domain, memory, SIZE, 0); // @inner-call
    CHECK(!ibv_dealloc_pd(domain) && !ibv_close_device(device));
}
