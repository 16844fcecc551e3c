/* Uses of mlock that are all correct. With a second argument, the last unlock is left out. */
#include "cases.h"

#include <sys/resource.h>

#define LAST(call) CHECK(argc > 2 || !(call))

int main(int argc, char **argv) {
    size_t page = getpagesize();
    char *memory = pages(8 * page);
    if (IS("in-pieces")) {
        CHECK(!mlock(memory, 4 * page) && !munlock(memory + page, page) && !munlock(memory, 1));
        LAST(munlock(memory + 2 * page, 2 * page));
    } else if (IS("all-at-once")) {
        CHECK(!mlock(memory, page) && !mlock2(memory + 2 * page, page, MLOCK_ONFAULT));
        LAST(munlock(memory, 8 * page));
    } else if (IS("again")) {
        CHECK(!mlock(memory, 2 * page) && !mlock(memory, 2 * page));
        LAST(munlock(memory, 2 * page));
    } else if (IS("nested")) {
        CHECK(!mlock(memory, page) && !mlock(memory, page) && !munlock(memory, page) && !munlock(memory, page));
        CHECK(!mlock(memory, 3 * page) && !mlock(memory + page, page));
        CHECK(!munlock(memory, 3 * page) && !munlock(memory + page, page));
    } else if (IS("one-start")) {
        CHECK(!mlock(memory, 2 * page) && !mlock(memory, page) && !munlock(memory, 2 * page) && !munlock(memory, page));
    } else if (IS("thousands")) {
        for (int offset = 0; offset < 3000; offset++) CHECK(!mlock(memory + offset, 1));
        CHECK(!munlockall());
        for (int offset = 0; offset < 3000; offset++) CHECK(!munlock(memory + offset, 1));
    } else if (IS("one-page")) {
        char *one = malloc(32), *between = malloc(32), *other = malloc(32);
        CHECK(!mlock(one, 32) && !mlock(other, 32));
        free(between);
        CHECK(!munlock(one, 32) && !munlock(other, 32));
    } else if (IS("remapped")) {
        CHECK(!mlock(memory, 2 * page));
        char *moved = mremap(memory, 2 * page, 2 * page, MREMAP_MAYMOVE | MREMAP_FIXED, memory + 4 * page);
        LAST(munlock(moved, 2 * page));
    } else if (IS("not-remapped")) {
        CHECK(!mlock(memory, 2 * page) && mremap(memory, page, 0, MREMAP_MAYMOVE) == MAP_FAILED);
        CHECK(mremap(memory, page, page, MREMAP_MAYMOVE) == memory);
        LAST(munlock(memory, 2 * page));
    } else if (IS("munlockall")) {
        CHECK(!mlock(memory, 2 * page));
        LAST(munlockall());
    } else if (IS("map-locked")) {
        CHECK(!munlock(mmap(NULL, page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0), page));
    } else if (IS("over-the-limit")) {
        CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){page, page}) && mlock(memory, 2 * page));
    } else { /* As libsodium does, it unlocks whether or not it got the lock. */
        CHECK(IS("refused") && mlock2(memory, page, -1) && !munlock(memory, page));
    }
}
