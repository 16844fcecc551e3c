/* MPI's memory, windows and sessions. The bindings for Fortran and Python call these C functions. */
#include "interfaces/interfaces.h"

/* MPI stays open until MPI_Finalize and the last MPI_Session_finalize have both been called. Libraries differ in how
 * long their memory lasts, so for that a later release is believed. */
INTERFACE(mpi_memory) = {"MPI", "block", .handle_is_address = true, .allocates = true, .closing_is_unsure = true};
INTERFACE(mpi_window) = {"MPI", "window", .checks_releases = true, .closing_is_unsure = true};

static word on_mpi_alloc(struct call *call) {
    word result = forward(call);
    if (succeeded(call, result)) hold_memory(call, *(word *)call->arguments[2], call->arguments[0], 0);
    return result;
}

/* An MPI_Win is an int in MPICH and a pointer in Open MPI, so a window goes by its low 32 bits. The memory that is
 * attached to it has the handles that follow its own. */
#define WINDOW_HANDLES ((word)1 << 31)

static word window_handle(uint32_t window) { return window * WINDOW_HANDLES; }
static word window_at(word pointer) { return window_handle(*(const uint32_t *)pointer); }

static word attachment_handle(const struct call *call) {
    return window_handle(call->arguments[0]) + 1 + hash_word(0, call->arguments[1]) % (WINDOW_HANDLES - 1);
}

/* A rank may give a window no memory, and then any address will do. */
static void hold_window(struct call *call, struct grant grant, word address, word nbytes) {
    grant.address = nbytes ? address : 0;
    grant.nbytes = nbytes;
    acquire(call, grant, NULL, 0);
}

static word on_window_create(struct call *call) {
    word result = forward(call), *given = call->arguments;
    if (succeeded(call, result)) hold_window(call, (struct grant){window_at(given[5])}, given[0], given[1]);
    return result;
}

static word on_window_allocate(struct call *call) {
    word result = forward(call), *given = call->arguments;
    if (succeeded(call, result))
        hold_window(call, (struct grant){window_at(given[5]), .is_block = true}, given[0] ? *(word *)given[4] : 0, given[0]);
    return result;
}

static word on_window_create_dynamic(struct call *call) {
    word result = forward(call);
    if (succeeded(call, result)) hold_window(call, (struct grant){window_at(call->arguments[2])}, 0, 0);
    return result;
}

static word on_window_attach(struct call *call) {
    word result = forward(call), *given = call->arguments;
    if (succeeded(call, result))
        hold_window(call, (struct grant){attachment_handle(call), .parent = window_handle(given[0])}, given[1], given[2]);
    return result;
}

static word on_window_detach(struct call *call) { return release(call, attachment_handle(call)); }

/* Freeing a window detaches its memory. */
static word on_window_free(struct call *call) {
    if (!call->arguments[0]) return forward(call);
    word window = window_at(call->arguments[0]);
    begin_releases(call, window + 1, window + WINDOW_HANDLES);
    word result = release(call, window);
    finish_releases(call, window + 1, window + WINDOW_HANDLES, succeeded(call, result));
    return result;
}

bool mpi_has_ended;
static atomic_int open_sessions;

static void close_mpi(struct call *call) {
    close_context(call, &mpi_memory, ANY_CONTEXT);
    close_context(call, &mpi_window, ANY_CONTEXT);
    if (open_sessions > 0) return;
    report_active_requests(call, NULL);
    STORE(mpi_has_ended, true);
}

/* Looks afterwards, since attribute callbacks free memory and complete requests from inside it. An active request may
 * keep it from ever returning, so those are also written down for the time of the call. */
static word on_mpi_finalize(struct call *call) {
    if (call->outer) return forward(call);
    struct text slots = {0};
    if (open_sessions <= 0) report_active_requests(call, &slots);
    word result = forward(call);
    lock();
    for (size_t at = 0; at < slots.size; at += sizeof(uint32_t)) ledger_retract(*(uint32_t *)(slots.bytes + at));
    unlock();
    discard(&slots);
    close_mpi(call);
    return result;
}

static bool is_from_profiling_layer(const struct call *call) { return call->outer && is_same(call->name + 1, call->outer->name); }

static word on_session_init(struct call *call) {
    word result = forward(call);
    if (!succeeded(call, result) || is_from_profiling_layer(call)) return result;
    open_sessions++;
    STORE(mpi_has_ended, false);
    return result;
}

/* The standard allows both questions at any time. */
static bool world_may_be_open(const struct call *call) {
    int (*initialized)(int *) = symbol_beside(call->target, "PMPI_Initialized"), is_initialized;
    int (*finalized)(int *) = symbol_beside(call->target, "PMPI_Finalized"), is_finalized;
    if (!initialized || !finalized || initialized(&is_initialized) || finalized(&is_finalized)) return true;
    return is_initialized && !is_finalized;
}

static word on_session_finalize(struct call *call) {
    word result = forward(call);
    if (succeeded(call, result) && !is_from_profiling_layer(call)) open_sessions--;
    if (succeeded(call, result) && !call->outer && !world_may_be_open(call)) close_mpi(call);
    return result;
}

#define WATCH_MPI(name, interface, handle) WATCH(MPI_##name, interface, handle) WATCH(PMPI_##name, interface, handle)
#define WATCH_WITH_LARGE_COUNT(name, interface, handle)             \
    WATCH_MPI(name, interface, handle)                              \
    WATCH_NEWER(MPI_##name##_c, MPI_##name, interface, handle)      \
    WATCH_NEWER(PMPI_##name##_c, PMPI_##name, interface, handle)
WATCH_MPI(Alloc_mem, mpi_memory, on_mpi_alloc)
WATCH_MPI(Free_mem, mpi_memory, on_release)
WATCH_WITH_LARGE_COUNT(Win_create, mpi_window, on_window_create)
WATCH_WITH_LARGE_COUNT(Win_allocate, mpi_window, on_window_allocate)
WATCH_WITH_LARGE_COUNT(Win_allocate_shared, mpi_window, on_window_allocate)
WATCH_MPI(Win_create_dynamic, mpi_window, on_window_create_dynamic)
WATCH_MPI(Win_attach, mpi_window, on_window_attach)
WATCH_MPI(Win_detach, mpi_window, on_window_detach)
WATCH_MPI(Win_free, mpi_window, on_window_free)

/* These have an interface of their own, so that what a callback does inside them is not taken for a repeat. */
INTERFACE(mpi_lifetime) = {"MPI", "session"};
WATCH_MPI(Finalize, mpi_lifetime, on_mpi_finalize)
WATCH_MPI(Session_init, mpi_lifetime, on_session_init)
WATCH_MPI(Session_finalize, mpi_lifetime, on_session_finalize)
