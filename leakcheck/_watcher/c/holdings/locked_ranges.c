/* Locks end with their mapping, follow it when it moves, and can be cut. Call these under the lock. */
#include "holdings/holdings.h"

struct grant lock_grant(word start, word end) {
    return (struct grant){.handle = start, .address = start, .nbytes = end - start};
}

/* Takes a range out of a lock. */
void cut_lock(struct holding *holding, word start, word end, uint32_t site) {
    word first = holding->grant.address, last = first + holding->grant.nbytes;
    if (start <= first && last <= end) {
        end_holding(holding, site);
    } else if (first < start && end < last) {
        struct holding tail = *holding;
        tail.grant = lock_grant(end, last);
        move_holding(holding, first, start - first);
        hold(&tail);
    } else if (first < start) {
        move_holding(holding, first, start - first);
    } else {
        move_holding(holding, end, last - end);
    }
}

/* Takes the locks on a range out of sight, while its pages move and its addresses are anyone's. Returns a list. */
struct holding *lift_locks(word start, word end, uint32_t site) {
    struct holding *lifted = NULL, *piece;
    FOR_EACH(holding, holdings_over(start, end)) {
        if (!holding->ends_with_mapping || !(piece = copy_holding(holding))) continue;
        word first = holding->by_range.start, last = holding->by_range.end;
        piece->grant = lock_grant(first > start ? first : start, last < end ? last : end);
        piece->next = lifted;
        lifted = piece;
        cut_lock(holding, start, end, site);
    }
    if (lifted) held->lifts++;
    return lifted;
}

void put_locks_back(struct holding *lifted, word moved_by) {
    held->lifts--;
    FOR_EACH(piece, lifted) {
        word start = piece->grant.address + moved_by;
        piece->grant = lock_grant(start, start + piece->grant.nbytes);
        piece->serial = next_serial();
        enroll(piece);
    }
}
