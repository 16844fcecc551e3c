/* mlock has no handles, and its locks do not nest: a call replaces, shortens or splits what it overlaps.
 * So a correct program's munlock may find its lock gone, or never granted. Each mlock therefore earns a credit
 * at its address, which pays for one munlock there. */
#include "interfaces/interfaces.h"

INTERFACE(locks) = {"mlock", "registration", .handle_is_address = true, .ends_with_mapping = true, .is_in_libc = true};

static void earn_credit(word address) {
    struct numbered *credits = intern(&held->credits, address);
    if (credits) credits->number++;
    note_acquisition();
}

static bool spend_credit(word address) {
    struct node *known = tree_find(held->credits, address);
    if (!known) return false;
    struct numbered *credits = CONTAINER_OF(known, struct numbered, by_hash);
    if (--credits->number == 0) forget_number(&held->credits, credits);
    return true;
}

static bool is_range(word address, word nbytes) { return nbytes && page_ceiling(address + nbytes) > address; }

/* mpool's own locks are not the program's business, but a callback inside a watched call may end the program's. */
static word on_lock(struct call *call) {
    word result = forward(call), address = call->arguments[0], nbytes = call->arguments[1];
    if (is_self_recorded(call) || !is_range(address, nbytes)) return result;
    bool is_granted = succeeded(call, result) && call->is_counted;
    bool is_refused = !is_granted && call->is_counted && (call->error == ENOMEM || call->error == EPERM);
    if (is_granted) hook_allocator();
    if (is_granted || is_refused)
        lock_with_site(call);
    else
        lock();
    earn_credit(address);
    if (is_granted) {
        FOR_EACH(old, holdings_over(address, address + nbytes))
            if (old->interface == &locks) cut_lock(old, address, address + nbytes, call->site);
        struct holding model = holding_for(call, lock_grant(address, address + nbytes));
        hold(&model);
    } else if (is_refused) {
        ledger_event((struct event){EVENT_REFUSED, &locks, call->site});
    }
    unlock();
    return result;
}

/* Takes the call's pages out of the locks that overlap this range, and says whether there were any. */
static bool unlock_over(const struct call *call, word start, word end) {
    word address = call->arguments[0], last = page_ceiling(address + call->arguments[1]);
    bool found = false;
    FOR_EACH(holding, holdings_over(start, end)) {
        if (holding->interface != &locks) continue;
        found = true;
        cut_lock(holding, page_floor(address), last, call->site);
    }
    return found;
}

/* As by mlockall or MAP_LOCKED. MS_INVALIDATE changes nothing on Linux, and is refused on locked pages. */
static bool kernel_has_locked(word start, word end) {
    return kernel(SYS_msync, start, end - start, (long)MS_INVALIDATE) && errno == EBUSY;
}

static word on_unlock(struct call *call) {
    word address = call->arguments[0], nbytes = call->arguments[1];
    if (is_self_recorded(call) || !is_range(address, nbytes)) return forward(call);
    word start = page_floor(address), end = page_ceiling(address + nbytes);
    lock_for(call);
    bool had_credit = spend_credit(address);
    /* By bytes first: two buffers on one page are each unlocked by a call of their own. */
    bool is_known = unlock_over(call, address, address + nbytes) || had_credit || unlock_over(call, start, end);
    unlock();
    if (!is_known && !kernel_has_locked(start, end)) {
        lock_for(call);
        unknown_release(call, address);
        unlock();
    }
    return forward(call);
}

static word on_unlock_all(struct call *call) {
    lock();
    FOR_EACH(holding, holdings_over(0, UINTPTR_MAX))
        if (holding->interface == &locks) end_holding(holding, 0);
    unlock();
    return forward(call);
}

#define WATCH_BOTH_WAYS(name, handle) WATCH(name, locks, handle) WATCH_SYSTEM_CALL(name, locks, handle)
WATCH_BOTH_WAYS(mlock, on_lock)
WATCH_BOTH_WAYS(mlock2, on_lock)
WATCH_BOTH_WAYS(munlock, on_unlock)
WATCH_BOTH_WAYS(munlockall, on_unlock_all)
