/* The ways into a watched call: the symbol that we export, or a pointer that dlsym gave out. */
#include "calls/calls.h"

word forward(struct call *call) {
    const word *given = call->arguments;
    errno = call->error;
    word result = call->system_call
                      ? kernel(call->system_call->number, given[0], given[1], given[2], given[3], given[4], given[5])
                      : ((word(*)(SIX_WORDS))call->target)(given[0], given[1], given[2], given[3], given[4], given[5]);
    call->error = errno;
    return result;
}

word run_call(struct call *call, handler *handle) {
    enter(call);
    word result = handle(call);
    leave(call);
    return result;
}

static OUT_OF_LINE word run_watched_call(SIX_WORDS, const struct watched_call *row, void *target, void *caller) {
    if (!target) { /* Only a weak reference gets here: it took our symbol for the library's. */
        errno = ENOSYS;
        return row->interface->fails_with_null ? 0 : -1;
    }
    if (!is_watching()) return ((word(*)(SIX_WORDS))target)(a, b, c, d, e, f);
    return run_call(&(struct call){row->name, row->interface, target, caller, {a, b, c, d, e, f}}, row->handle);
}

void __lsan_do_leak_check(void) IF_LOADED;

/* A preloaded LeakSanitizer starts at the first malloc, and crashes if one of its other functions is called before that.
 * Starting it now also puts its check after our destructor, so that we learn of the exit. */
__attribute__((constructor(101))) static void start_leak_sanitizer(void) {
    void *volatile block = __lsan_do_leak_check ? malloc(1) : NULL;
    if (block) free(block);
}

/* LeakSanitizer takes what we left in registers for pointers, and what we left on the stack once later frames have
 * grown over it. This is reached by a jump, so it also wipes the frame that called it. */
#if __has_attribute(zero_call_used_regs)
__attribute__((zero_call_used_regs("all")))
#endif
static OUT_OF_LINE word wipe_traces(word result) {
    volatile word below[1024];
    for (size_t index = 0; index < COUNT(below); index++) below[index] = 0;
    return result;
}

static inline word leaving_no_trace(word result) { return __lsan_do_leak_check ? wipe_traces(result) : result; }

/* Returns the function that the caller would have been bound to without us.
 * RTLD_NEXT does not see libraries that were loaded RTLD_LOCAL. */
static void *bound_for(const void *caller, const char *name) {
    void *target = next_symbol(name);
    return target ? target : symbol_beside(caller, name);
}

/* libc's are found once, so that a signal handler or an allocator can call them without the loader. */
__attribute__((constructor)) static void find_libc_targets(void) {
    FOR_ROWS(row, watched_calls)
        if (row->interface->is_in_libc) STORE(row->libc_target, next_symbol(row->name));
}

static bool is_watched_outside_libc(const char *name) {
    FOR_ROWS(row, watched_calls)
        if (is_same(name, row->name)) return !row->interface->is_in_libc;
    return false;
}

static void note_old_version(const char *path) { post_note(NOTE_OLD_VERSION, path); }

__attribute__((constructor)) static void correct_all_references(void) {
    is_watching(); /* It opens the board. */
    correct_references((struct corrections){is_watched_outside_libc, note_old_version});
}

struct destination {
    const struct watched_call *row;
    void *target;
};

static struct destination find_destination(const struct watched_call *row, const void *caller) {
    void *target = sole_definition(row->name);
    if (!target) target = bound_for(caller, row->name);
    if (!target) target = any_symbol(row->name); /* A tail call hides the true caller. */
    return !target && row->substitute ? find_destination(row->substitute, caller) : (struct destination){row, target};
}

static struct destination destination_for(const struct watched_call *row, const void *caller) {
    /* Every thread's stack pays for these, so distant rows share one. */
    static PER_THREAD struct binding {
        const struct watched_call *row;
        void *library;
        uint64_t unloads;
        struct destination destination;
    } bindings[32];
    if (LOAD(row->libc_target)) return (struct destination){row, LOAD(row->libc_target)};
    struct binding *last = &bindings[ROW_NUMBER(row, watched_calls) % COUNT(bindings)];
    struct binding now = {row, object_at(caller), unload_count};
    if (last->row == row && last->destination.target && last->library == now.library && last->unloads == now.unloads) return last->destination;
    int error = errno;
    now.destination = find_destination(row, caller);
    *last = now;
    errno = error;
    return now.destination;
}

OUT_OF_LINE word call_by_symbol(SIX_WORDS, struct watched_call *row, void *caller) {
    struct destination destination = destination_for(row, caller);
    return leaving_no_trace(run_watched_call(a, b, c, d, e, f, destination.row, destination.target, caller));
}

/* A process can hold several copies of a library, so each function that dlsym finds gets a relay of its own. */
#define EIGHT(X, prefix) X(prefix##0) X(prefix##1) X(prefix##2) X(prefix##3) X(prefix##4) X(prefix##5) X(prefix##6) X(prefix##7)
#define SIXTY_FOUR(X, prefix)                                                         \
    EIGHT(X, prefix##0) EIGHT(X, prefix##1) EIGHT(X, prefix##2) EIGHT(X, prefix##3) \
    EIGHT(X, prefix##4) EIGHT(X, prefix##5) EIGHT(X, prefix##6) EIGHT(X, prefix##7)
#define EACH_RELAY(X) SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01) /* In octal. */

static _Atomic word routes[128]; /* A target, above its row's index in the low byte. */

static OUT_OF_LINE word call_by_route(SIX_WORDS, word route, void *caller) {
    return leaving_no_trace(run_watched_call(a, b, c, d, e, f, &__start_watched_calls[route & 0xFF], (void *)(route >> 8), caller));
}

#define AS_RELAY(number) \
    static word relay_##number(SIX_WORDS) { return call_by_route(a, b, c, d, e, f, routes[number], __builtin_return_address(0)); }
EACH_RELAY(AS_RELAY)

#define AS_RELAY_NAME(number) relay_##number,
static word (*const relays[COUNT(routes)])(SIX_WORDS) = {EACH_RELAY(AS_RELAY_NAME)};

void *relay_to(const struct watched_call *row, void *target) {
    word route = ((word)target << 8) | ROW_NUMBER(row, watched_calls);
    for (size_t number = 0; number < COUNT(routes); number++)
        if (routes[number] == route) return relays[number];
    for (size_t number = 0; number < COUNT(routes); number++) {
        word old = routes[number];
        bool is_spare = !old || !object_at((void *)(old >> 8));
        if (is_spare && atomic_compare_exchange_strong(&routes[number], &old, route)) return relays[number];
    }
    lock();
    ledger_fail(ENOBUFS);
    unlock();
    return target;
}

static OUT_OF_LINE void *watched_symbol(void *handle, const struct watched_call *row, const void *caller) {
    const char *name = row->name;
    void *target = real_dlsym(handle, name);
    if (is_ours(target)) {
        target = handle == RTLD_DEFAULT ? bound_for(caller, name) : next_symbol(name);
        if (!target) return real_dlsym(RTLD_NEXT, name); /* Fails, and leaves dlerror its message. */
    }
    return target && is_watching() ? relay_to(row, target) : target;
}

/* For ctypes and other callers that look in one library, past us. It also keeps our symbols from being found
 * where the library that they stand for is absent. */
EXPORT void *dlsym(void *handle, const char *name) {
    if (handle != RTLD_NEXT) {
        void *caller = __builtin_return_address(0);
        FOR_ROWS(row, watched_calls)
            if (is_same(name, row->name)) return watched_symbol(handle, row, caller);
        if (is_memory_symbol(name)) return memory_symbol(handle, name, caller);
    }
    /* This must compile to a jump: the answer depends on who is seen to be asking. */
    return libc_dlsym()(handle, name);
}
