/* As a library, verbs with no adapter: one function calls the other, and one handle is given out again and again.
 * As a program, its user. */
#include "cases.h"

enum { ON_DEMAND = 1 << 6 };
struct region {
    void *device, *domain, *address;
    size_t nbytes;
} *ibv_reg_mr(void *domain, void *address, size_t nbytes, int access);
int ibv_dereg_mr(struct region *region);
int ibv_rereg_mr(struct region *region, int flags, void *domain, void *address, size_t nbytes, int access);

#ifdef LIBRARY
static struct region only;

struct region *ibv_reg_mr_iova2(void *domain, void *address, size_t nbytes, void *iova, int access) {
    only = (struct region){domain, domain, address, nbytes};
    return &only;
}

struct region *ibv_reg_mr(void *domain, void *address, size_t nbytes, int access) {
    return ibv_reg_mr_iova2(domain, address, nbytes, address, access);
}

struct region *unwatched_region(void) {
    only.nbytes = SIZE;
    return &only;
}

/* As in the real library, older versions stand beside the current ones. */
void outdated(void) { abort(); }
__asm__(".symver outdated, ibv_reg_mr@OLD; .symver outdated, ibv_dereg_mr@OLD; .symver outdated, ibv_rereg_mr@OLD");

int ibv_rereg_mr(struct region *region, int flags, void *domain, void *address, size_t nbytes, int access) { return 0; }

int ibv_dereg_mr(struct region *region) {
    int status = region->nbytes ? 0 : 22;
    region->nbytes = 0;
    return status;
}
#else
struct region *ibv_reg_mr_iova2(void *domain, void *address, size_t nbytes, void *iova, int access);
struct region *unwatched_region(void);

int main(int argc, char **argv) {
    if (IS("unwatched")) return ibv_dereg_mr(unwatched_region());
    char *memory = pages(SIZE);
    int access = argc > 2 ? ON_DEMAND : 0;
    struct region *region = IS("iova") ? ibv_reg_mr_iova2(argv, memory, SIZE, memory, access)
                                       : ibv_reg_mr(argv, memory, SIZE, access); // @made
    if (IS("again")) ibv_rereg_mr(region, 0, NULL, NULL, 0, 0);
    if (!IS("twice")) munmap(memory, SIZE);
    ibv_dereg_mr(region); // @released
    if (IS("twice")) ibv_dereg_mr(region); // @twice
}
#endif
