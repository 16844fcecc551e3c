/* A summary of the held ranges, by which nearly every free is passed on after a test or two, with no lock.
 * It is outside `state`, to save a load. What a forked child inherits only makes it look more closely. */
#include "watcher.h"

struct sieve sieve = {.smallest = SIZE_MAX, .start = UINTPTR_MAX};

/* MPI's blocks need not be malloc's, so the size in front of one means nothing. */
static void count_start(const struct holding *holding, int change) {
    if (holding->grant.nbytes > SMALL_BLOCK && holding->interface != MPI) return;
    word address = holding->grant.address;
    POKE(*starts_near(address), *starts_near(address) + change);
    POKE(*starts_near(address - SMALL_BLOCK), *starts_near(address - SMALL_BLOCK) + change);
}

void sieve_add(const struct holding *holding) {
    word nbytes = holding->interface == MPI ? 0 : holding->grant.nbytes;
    if (nbytes < sieve.smallest) POKE(sieve.smallest, nbytes);
    if (holding->by_range.start < sieve.start) POKE(sieve.start, holding->by_range.start);
    if (holding->by_range.end > sieve.end) POKE(sieve.end, holding->by_range.end);
    POKE(sieve.harmless, sieve.smallest > SMALL_BLOCK ? SMALL_BLOCK : 0);
    count_start(holding, 1);
    POKE(sieve.glibc_mask, PEEK(is_glibc_heap) ? UINTPTR_MAX : 0);
}

void sieve_remove(const struct holding *holding) { count_start(holding, -1); }

/* The bounds only widen, until nothing is held. */
void sieve_tighten(void) {
    if (state->by_range) return;
    POKE(sieve.glibc_mask, 0);
    POKE(sieve.smallest, SIZE_MAX);
    POKE(sieve.start, UINTPTR_MAX);
    POKE(sieve.end, 0);
}
