/* What a program asks NCCL to register or allocate. RCCL has the same functions. The memory is usually a GPU's, so its
 * address is not followed. */
#include "interfaces/interfaces.h"

/* A communicator that does not block answers that the call is in progress. */
static bool nccl_succeeded(word status) {
    enum { IN_PROGRESS = 7 };
    return (int)status == 0 || (int)status == IN_PROGRESS;
}

#define NCCL_TRAITS nccl_succeeded, .checks_releases = true
INTERFACE(nccl_memory) = {"NCCL", "block", NCCL_TRAITS, .handle_is_address = true, .allocates = true};
INTERFACE(nccl_registration) = {"NCCL", "registration", NCCL_TRAITS, .closing_releases = true};
INTERFACE(nccl_window) = {"NCCL", "window", NCCL_TRAITS, .closing_releases = true};
INTERFACE(nccl_group) = {"NCCL", "group"};

/* Inside a group, a window gets its handle only when the group ends. Until then it goes by the place for that. */
static PER_THREAD int group_depth;
static PER_THREAD struct text awaited_places;

static word on_nccl_allocate(struct call *call) {
    word result = forward(call), *given = call->arguments;
    if (succeeded(call, result) && *(word *)given[0]) acquire(call, (struct grant){*(word *)given[0], .nbytes = given[1]}, NULL, 0);
    return result;
}

static word on_nccl_register(struct call *call) {
    word result = forward(call), *given = call->arguments;
    if (!succeeded(call, result) || !given[3]) return result;
    word handle = *(word *)given[3]; /* It is null if NCCL has no use for the registration. */
    if (!handle && group_depth && call->interface == &nccl_window) {
        handle = given[3];
        put_bytes(&awaited_places, &handle, sizeof handle);
    }
    if (handle) acquire(call, (struct grant){handle, {given[0]}, .nbytes = given[2]}, NULL, 0);
    return result;
}

static word on_nccl_deregister(struct call *call) { return release(call, call->arguments[1]); }

static word on_nccl_destroy(struct call *call) {
    if (call->arguments[0]) close_context(call, &nccl_window, call->arguments[0]);
    return on_close(call);
}

static word on_group_start(struct call *call) {
    group_depth++;
    return forward(call);
}

static word on_group_end(struct call *call) {
    word result = forward(call);
    if (!group_depth || --group_depth) return result;
    for (size_t at = 0; at < awaited_places.size; at += sizeof(word)) {
        word place = *(word *)(awaited_places.bytes + at), handle = *(word *)place;
        lock();
        FOR_EACH(window, holdings_with(place, place + 1))
            if (window->interface == &nccl_window) handle ? rename_holding(window, handle) : end_holding(window, 0);
        unlock();
    }
    discard(&awaited_places);
    awaited_places = (struct text){0};
    return result;
}

WATCH(ncclMemAlloc, nccl_memory, on_nccl_allocate)
WATCH(ncclMemFree, nccl_memory, on_release)
WATCH(ncclCommRegister, nccl_registration, on_nccl_register)
WATCH(ncclCommDeregister, nccl_registration, on_nccl_deregister)
WATCH(ncclCommWindowRegister, nccl_window, on_nccl_register)
WATCH(ncclCommWindowDeregister, nccl_window, on_nccl_deregister)
WATCH(ncclCommDestroy, nccl_registration, on_nccl_destroy)
WATCH(ncclCommAbort, nccl_registration, on_nccl_destroy)
WATCH(ncclGroupStart, nccl_group, on_group_start)
WATCH(ncclGroupEnd, nccl_group, on_group_end)
