/* The ways into a watched call: the symbol that we export, or a pointer that dlsym gave out. */
#include "calls/calls.h"

word forward(struct call *call) {
    const word *given = call->arguments;
    errno = call->error;
    word result = call->system_call
                      ? kernel(call->system_call->number, given[0], given[1], given[2], given[3], given[4], given[5])
                      : ((word(*)(ALL_WORDS))call->target)(given[0], given[1], given[2], given[3], given[4], given[5], given[6],
                                                           given[7], given[8], given[9], given[10], given[11], given[12]);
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
    return run_call(&(struct call){row->name, row->interface, target, caller, ARGUMENTS(a, b, c, d, e, f)}, row->handle);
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

word leaving_no_trace(word result) { return __lsan_do_leak_check ? wipe_traces(result) : result; }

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

/* There are hundreds of rows, and most names that we are asked about are like none of them. */
static const struct watched_call *row_named(const char *name) {
    static uint64_t filter[1024];
    static bool is_filled;
    if (!__atomic_load_n(&is_filled, __ATOMIC_ACQUIRE)) {
        FOR_ROWS(row, watched_calls) __atomic_fetch_or(&filter[hash_name(row->name) / 64 % COUNT(filter)], 1ull << hash_name(row->name) % 64, __ATOMIC_RELAXED);
        __atomic_store_n(&is_filled, true, __ATOMIC_RELEASE);
    }
    uint32_t hash = hash_name(name);
    if (!(LOAD(filter[hash / 64 % COUNT(filter)]) >> hash % 64 & 1)) return NULL;
    FOR_ROWS(row, watched_calls)
        if (is_same(name, row->name)) return row;
    return NULL;
}

static bool is_watched_outside_libc(const char *name) {
    const struct watched_call *row = row_named(name);
    return row && !row->interface->is_in_libc;
}

static void note_old_version(const char *path) { post_note(NOTE_OLD_VERSION, path); }

__attribute__((constructor)) static void correct_all_references(void) {
    is_watching(); /* It opens the board. */
    correct_references((struct corrections){is_watched_outside_libc, note_old_version});
}

/* A library that is loaded later is first used through dlsym, as a Python extension is. mpi4py then tests hundreds of
 * weak references, to learn which functions its MPI has. */
static OUT_OF_LINE void correct_loaded_library(const struct link_map *library) {
    static uint64_t corrected[64];
    uint64_t hash = hash_word(hash_word(0, (word)library), unload_count);
    if (!page_bytes || LOAD(corrected[hash % COUNT(corrected)]) == hash) return;
    int error = errno;
    correct_references((struct corrections){is_watched_outside_libc, .only = library});
    STORE(corrected[hash % COUNT(corrected)], hash);
    errno = error;
}

void *target_for(const char *name, const void *caller) {
    void *target = sole_definition(name);
    if (!target) target = bound_for(caller, name);
    return target ? target : any_symbol(name); /* A tail call hides the true caller. */
}

struct destination {
    const struct watched_call *row;
    void *target;
};

static struct destination find_destination(const struct watched_call *row, const void *caller) {
    void *target = target_for(row->name, caller);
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

static _Atomic word routes[128]; /* A target, above its row's index. */
enum { ROW_BITS = 12 };

static OUT_OF_LINE word call_by_route(SIX_WORDS, word route, void *caller) {
    return leaving_no_trace(run_watched_call(a, b, c, d, e, f, &__start_watched_calls[route % (1 << ROW_BITS)], (void *)(route >> ROW_BITS), caller));
}

#define AS_RELAY(number) \
    static word relay_##number(SIX_WORDS) { return call_by_route(a, b, c, d, e, f, routes[number], __builtin_return_address(0)); }
EACH_RELAY(AS_RELAY)

#define AS_RELAY_NAME(number) relay_##number,
static word (*const relays[COUNT(routes)])(SIX_WORDS) = {EACH_RELAY(AS_RELAY_NAME)};

void *relay_to(const struct watched_call *row, void *target) {
    /* Our own symbol serves if it leads to the same function. If not, the asker is one MPI that wraps another. */
    if (row->entry) return sole_definition(row->name) == target ? row->entry : target;
    word route = ((word)target << ROW_BITS) | ROW_NUMBER(row, watched_calls);
    for (size_t number = 0; number < COUNT(routes); number++)
        if (routes[number] == route) return relays[number];
    for (size_t number = 0; number < COUNT(routes); number++) {
        word old = routes[number];
        bool is_spare = !old || !object_at((void *)(old >> ROW_BITS));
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
        if (handle != RTLD_DEFAULT) correct_loaded_library(handle);
        const struct watched_call *row = row_named(name);
        if (row) return watched_symbol(handle, row, caller);
        if (is_memory_symbol(name)) return memory_symbol(handle, name, caller);
    }
    /* This must compile to a jump: the answer depends on who is seen to be asking. */
    return libc_dlsym()(handle, name);
}
