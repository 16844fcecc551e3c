/* Handlers that suit several interfaces. */
#include "calls/calls.h"

bool succeeded(const struct call *call, word result) {
    return call->interface->succeeded ? call->interface->succeeded(result) : (int)result == 0;
}

/* Records what a call registered. With `parts`, one handle stands for several ranges. */
void acquire(struct call *call, struct grant grant, const struct iovec *parts, size_t count) {
    if (is_repeat(call)) return; /* Both calls return this handle, and it will be released once. */
    if (call->is_counted) hook_allocator();
    struct holding model;
    for (size_t index = 0; index == 0 || index < count; index++) {
        if (count) grant.address = (word)parts[index].iov_base, grant.nbytes = parts[index].iov_len;
        lock_for(call);
        if (!index) model = holding_for(call, grant);
        model.grant = grant;
        model.site = call->site;
        hold(&model);
        unlock();
    }
}

/* Comes before the real call, which may crash on a bad handle, or hand a good one to another thread.
 * Returns the slot of the event, if it is a bad one. */
static uint32_t begin_release(struct call *call, word handle) {
    lock_for(call);
    const struct holding *newest = newest_with(call->interface, handle);
    struct grant grant = newest ? newest->grant : (struct grant){0};
    uint32_t event = newest ? 0 : unknown_release(call, handle);
    FOR_EACH(part, newest ? holdings_with(handle, handle + 1) : NULL)
        if (part->serial == newest->serial) part->released_by = call;
    unlock();
    if (grant.is_block) check_returned_block(call, grant.address, grant.nbytes);
    return event;
}

word release(struct call *call, word handle) {
    if (!handle) return forward(call);
    uint32_t event = begin_release(call, handle);
    word result = forward(call);
    /* A destructor may find that the library has shut down. The memory is gone then, so it is no leak. */
    call->is_late = call->interface->shut_down_status && (int)result == call->interface->shut_down_status;
    bool is_gone = call->is_late || succeeded(call, result);
    finish_releases(call, handle, handle + 1, is_gone);
    if (event && call->interface->checks_releases && is_gone) {
        lock();
        ledger_retract(event);
        unlock();
    }
    return result;
}

word on_release(struct call *call) { return release(call, call->arguments[0]); }

/* For a call that is mostly given things that we do not watch. */
word on_release_if_held(struct call *call) {
    return is_held(call->interface, call->arguments[0]) ? on_release(call) : forward(call);
}

/* Looks first, since a library may abort when it finds registrations left. */
word on_close(struct call *call) {
    if (call->arguments[0]) close_context(call, call->interface, call->arguments[0]);
    return forward(call);
}

/* For a function that finds another by name, as `lookup(name, &function)`. CUDA's leaves out the name's version. */
word on_lookup(struct call *call) {
    word result = forward(call);
    const char *name = (const char *)call->arguments[0];
    void **function = (void **)call->arguments[1];
    if ((int)result || !name || !function || !*function || is_ours(*function)) return result;
    size_t length = strlen(name);
    const struct watched_call *found = NULL;
    FOR_ROWS(row, watched_calls) {
        if (strncmp(row->name, name, length)) continue;
        if (!strcmp(row->name + length, "_v2") || (!found && !row->name[length])) found = row;
    }
    /* A relay is reused once its target's library has gone, so the target must be in one. */
    if (found && object_at(*function)) *function = relay_to(found, *function);
    return result;
}

void hold_memory(struct call *call, word address, word nbytes, word context) {
    if (address) acquire(call, (struct grant){address, {context}, address, nbytes, .is_block = call->interface->allocates}, NULL, 0);
}
