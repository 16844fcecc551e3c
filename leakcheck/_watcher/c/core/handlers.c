/* Handlers that suit several interfaces. */
#include "core/watcher.h"

bool succeeded(const struct call *call, word result) {
    return call->interface->succeeded ? call->interface->succeeded(result) : (int)result == 0;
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
