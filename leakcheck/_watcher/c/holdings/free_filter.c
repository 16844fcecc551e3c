/* A summary of the held ranges, by which nearly every free is passed on after a test or two, with no lock.
 * It is outside `state`, to save a load. What a forked child inherits only makes it look more closely. */
#include "holdings/holdings.h"

struct free_filter free_filter = {.smallest = SIZE_MAX, .minus_start = -UINTPTR_MAX};
bool is_glibc_heap, has_buffers;
uint32_t buffer_counts[COUNT(buffer_counts)];

/* A library's blocks need not be malloc's, so the size in front of one means nothing. */
static void count_start(const struct holding *holding, int change) {
    if (holding->grant.nbytes > SMALL_BLOCK && !holding->grant.is_block) return;
    word address = holding->grant.address;
    STORE(*starts_near(address), *starts_near(address) + change);
    STORE(*starts_near(address - SMALL_BLOCK), *starts_near(address - SMALL_BLOCK) + change);
}

void free_filter_add(const struct holding *holding) {
    word nbytes = holding->grant.is_block ? 0 : holding->grant.nbytes;
    if (nbytes < free_filter.smallest) STORE(free_filter.smallest, nbytes);
    if (holding->by_range.start < held_start()) STORE(free_filter.minus_start, -holding->by_range.start);
    if (holding->by_range.end > held_end()) STORE(free_filter.minus_end, -holding->by_range.end);
    STORE(free_filter.safe_below, free_filter.smallest > SMALL_BLOCK ? SMALL_BLOCK : 0);
    count_start(holding, 1);
    __atomic_store_n(&free_filter.era, hash_word(free_filter.era, 1), __ATOMIC_RELEASE);
    if (LOAD(is_glibc_heap)) STORE(free_filter.glibc_mask, UINTPTR_MAX);
}

void free_filter_remove(const struct holding *holding) { count_start(holding, -1); }

/* The bounds only widen, until nothing is held. */
void free_filter_tighten(void) {
    if (held->by_range) return;
    STORE(free_filter.glibc_mask, 0);
    STORE(free_filter.smallest, SIZE_MAX);
    STORE(free_filter.minus_start, -UINTPTR_MAX);
    STORE(free_filter.minus_end, 0);
}
