/* As a library, the current registration calls with no adapter. As a program, their user. */
#include "cases.h"
#include <infiniband/verbs.h>

#ifdef LIBRARY
struct ibv_mr *ibv_reg_mr_ex(struct ibv_pd *domain, struct ibv_mr_init_attr *asked) {
    static struct ibv_mr only;
    only = (struct ibv_mr){.pd = domain, .addr = asked->addr, .length = asked->length};
    return &only;
}

struct ibv_mr *ibv_reg_buf_mr(struct ibv_pd *domain, struct ibv_buf *buffer, void *address, size_t nbytes, int access) {
    return ibv_reg_mr_ex(domain, &(struct ibv_mr_init_attr){nbytes, access, IBV_REG_MR_MASK_ADDR, .addr = address});
}

int ibv_dereg_mr(struct ibv_mr *region) { return 0; }
void ibv_unimport_mr(struct ibv_mr *region) {}
#else
#define THEN(name) (!strcmp(argv[2], name))

int main(int argc, char **argv) {
    struct ibv_mr_init_attr asked = {SIZE, 0, IBV_REG_MR_MASK_ADDR, .addr = pages(SIZE)};
    if (IS("on-demand")) asked.access = IBV_ACCESS_ON_DEMAND;
    if (IS("dmabuf")) asked.comp_mask = IBV_REG_MR_MASK_FD;
    struct ibv_mr *region = NULL;
    if (IS("ibv_reg_buf_mr")) region = ibv_reg_buf_mr(NULL, NULL, asked.addr, SIZE, 0); // @ibv_reg_buf_mr
    if (!region) region = ibv_reg_mr_ex(NULL, &asked); // @ibv_reg_mr_ex
    if (THEN("unmapped")) munmap(asked.addr, SIZE); // @unmapped
    if (THEN("handed-over")) ibv_unimport_mr(region);
    if (THEN("unmapped") || THEN("correct")) ibv_dereg_mr(region);
}
#endif
