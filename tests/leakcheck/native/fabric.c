#include "cases.h"
#include <rdma/fi_domain.h>

int main(int argc, char **argv) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->fabric_attr->prov_name = strdup(argc > 2 ? argv[2] : "tcp");
    hints->caps = FI_RMA;
    CHECK(!fi_getinfo(FI_VERSION(1, 9), "127.0.0.1", NULL, FI_SOURCE, hints, &info));
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_mr *region;
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    char *memory = IS("freed") ? malloc(SIZE) : pages(SIZE);
    if (IS("other-calls")) {
        struct iovec whole = {memory, SIZE};
        struct fi_mr_attr attributes = {&whole, 1, FI_REMOTE_READ, .requested_key = 2};
        CHECK(!fi_mr_regv(domain, &whole, 1, FI_REMOTE_READ, 0, 1, 0, &region, NULL)); // @vector
        CHECK(!fi_mr_regattr(domain, &attributes, 0, &region)); // @attributes
        return 0;
    }
    CHECK(!fi_mr_reg(domain, memory, SIZE, FI_REMOTE_READ, 0, 7, 0, &region, argv)); // @made
    CHECK(fi_mr_key(region) == 7 && region->fid.context == argv);
    if (IS("leak")) return 0;
    if (IS("unmapped")) munmap(memory, SIZE); // @unmapped
    if (IS("freed")) free(memory); // @freed
    if (IS("closed")) _exit(!fi_close(&domain->fid)); // @closed
    CHECK(!fi_close(&region->fid)); // @released
    CHECK(!fi_close(&domain->fid) && !fi_close(&fabric->fid));
}
