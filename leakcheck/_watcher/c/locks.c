/* mlock has no handles, and its locks do not nest: a call replaces, shortens or splits what it overlaps. */
#include "watcher.h"

/* Takes a range out of a lock. Returns the lock's ending, if nothing is left of it. */
struct ending *cut_lock(struct holding *holding, word start, word end, uint32_t site) {
    word first = holding->grant.address, last = first + holding->grant.nbytes;
    if (start <= first && last <= end) return end_holding(holding, site);
    if (first < start && end < last) {
        struct holding tail = *holding;
        tail.grant = (struct grant){.handle = end, .address = end, .nbytes = last - end};
        move_holding(holding, first, start - first);
        hold(&tail);
    } else if (first < start) {
        move_holding(holding, first, start - first);
    } else {
        move_holding(holding, end, last - end);
    }
    return NULL;
}

static bool is_range(word address, word nbytes) { return nbytes && page_ceiling(address + nbytes) > address; }

word on_lock(struct call *call) {
    word result = forward(call), address = call->arguments[0], nbytes = call->arguments[1];
    if ((int)result || !call->is_counted || !is_range(address, nbytes)) return result;
    lock_for(call);
    FOR_EACH(old, holdings_over(address, address + nbytes)) {
        struct ending *ending = old->interface == LOCK ? cut_lock(old, address, address + nbytes, call->site) : NULL;
        if (ending) ending->owed++;
    }
    struct holding model = describe(call, (struct grant){.handle = address, .address = address, .nbytes = nbytes});
    hold(&model);
    unlock();
    return result;
}

/* Takes the call's pages out of the locks that overlap this range, and says whether there were any. */
static bool unlock_over(const struct call *call, word start, word end) {
    word address = call->arguments[0], last = page_ceiling(address + call->arguments[1]);
    bool found = false;
    FOR_EACH(holding, holdings_over(start, end)) {
        if (holding->interface != LOCK) continue;
        found = true;
        bool is_its_own = holding->grant.handle == address;
        struct ending *ending = cut_lock(holding, page_floor(address), last, call->site);
        if (ending && !is_its_own) ending->owed++;
    }
    return found;
}

static bool settle_debt(word address) {
    struct ending *ending = ending_of(LOCK, address);
    if (!ending || !ending->owed) return false;
    ending->owed--;
    return true;
}

/* As by mlockall or MAP_LOCKED. MS_INVALIDATE changes nothing on Linux, and is refused on locked pages. */
static bool kernel_has_locked(word start, word end) {
    return syscall(SYS_msync, start, end - start, (long)MS_INVALIDATE) && errno == EBUSY;
}

word on_unlock(struct call *call) {
    word address = call->arguments[0], nbytes = call->arguments[1];
    /* mpool's own unlock ends none of the program's locks, but one from a callback inside a watched call does. */
    if ((!call->is_counted && !call->outer) || !is_range(address, nbytes)) return forward(call);
    word start = page_floor(address), end = page_ceiling(address + nbytes);
    lock_for(call);
    /* By bytes first: two buffers on one page are each unlocked by a call of their own. */
    bool is_known = unlock_over(call, address, address + nbytes) || settle_debt(address);
    if (!is_known) is_known = unlock_over(call, start, end);
    unlock();
    if (!is_known && !kernel_has_locked(start, end)) {
        lock();
        unknown_release(call, address);
        unlock();
    }
    return forward(call);
}

word on_unlock_all(struct call *call) {
    lock();
    FOR_EACH(holding, holdings_over(0, UINTPTR_MAX))
        if (holding->interface == LOCK) end_holding(holding, 0)->owed++;
    unlock();
    return forward(call);
}
