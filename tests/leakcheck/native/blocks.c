/* Locks `count` bytes at `offset` in a block of `size`, frees the block, and then unlocks them.
 * An offset may be negative, as when a range is rounded to pages. */
#include "cases.h"

int main(int argc, char **argv) {
    size_t size = atol(argv[1]), offset = atol(argv[2]), count = atol(argv[3]), page = getpagesize();
    char *block = malloc(size);
    while ((size_t)block % page != page - 16) { /* So that most of it is on the next page. */
        CHECK(malloc(1 + rand() % 100));
        block = malloc(size);
    }
    CHECK(!mlock(block + offset, count));
    free(block);
    munlock(block + offset, count);
}
