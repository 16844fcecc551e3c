/* An old code base with two leaks. The baseline's tests edit copies of it, at the comments in capitals. */
#include <stdlib.h>
#include <sys/mman.h>

void *page(void) { return aligned_alloc(4096, 4096); }

/* Built with -O2, this ends in a tail call, and so has no frame. */
__attribute__((noinline)) void load(void *weights) {
    mlock(weights, 4096);
}

static void cache(void) {
    /* ADD HERE */
    mlock(page(), 4096); /* FIX ME */
}

int main(void) {
    for (int round = 0; round < 1; round++)
        load(page());
    cache();
    return 0;
}
