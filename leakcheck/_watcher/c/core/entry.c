/* The ways into a watched call: the symbol that we export, or a pointer that dlsym gave out. */
#include "core/watcher.h"

#define AS_INDEX(symbol, interface, handle) INDEX_##symbol,
enum { EACH_CALL(AS_INDEX) CALL_COUNT };

#define AS_ROW(symbol, interface, handle) {#symbol, interface, handle},
static const struct row {
    const char *name;
    enum interface interface;
    handler *handle;
} rows[] = {EACH_CALL(AS_ROW)};

static PER_THREAD struct call *innermost;
static PER_THREAD int role;

/* The calling thread's marker, which a library with a table of its own sets around its calls. See roles.py. */
EXPORT int *leakcheck_watcher_role(void) { return &role; }

static word checksum_of(const struct call *call) { return hash_word(1, (word)call); }

/* An error handler may have left the last call by longjmp or an exception. Then its frame is below us, or has
 * been written over. */
static bool is_live(const struct call *call, const void *here) {
    return call && (word)call > (word)here && call->checksum == checksum_of(call);
}

bool is_inside_a_call(void) { return is_live(innermost, __builtin_frame_address(0)); }

void enter(struct call *call) {
    call->error = errno;
    call->outer = is_live(innermost, call) ? innermost : NULL;
    call->is_counted = !call->outer && role != ROLE_REGISTERS;
    call->is_excused = call->outer || role != ROLE_PROGRAM;
    call->checksum = checksum_of(call);
    innermost = call;
}

word forward(struct call *call) {
    const word *given = call->arguments;
    errno = call->error;
    word result = ((word(*)(SIX_WORDS))call->target)(given[0], given[1], given[2], given[3], given[4], given[5]);
    call->error = errno;
    return result;
}

void leave(struct call *call) {
    innermost = call->outer;
    errno = call->error;
}

static OUT_OF_LINE word run_watched_call(SIX_WORDS, size_t index, void *target, void *caller) {
    const struct row *row = &rows[index];
    if (!target) { /* Only a weak reference gets here: it took our symbol for the library's. */
        errno = ENOSYS;
        return row->interface == VERBS ? 0 : -1;
    }
    if (!is_watching()) return ((word(*)(SIX_WORDS))target)(a, b, c, d, e, f);
    struct call call = {row->name, row->interface, target, caller, {a, b, c, d, e, f}};
    enter(&call);
    word result = row->handle(&call);
    leave(&call);
    return result;
}

/* Returns the function that the caller would have been bound to without us.
 * RTLD_NEXT does not see libraries that were loaded RTLD_LOCAL. */
static void *bound_for(const void *caller, const char *name) {
    void *target = next_symbol(name);
    return target ? target : symbol_beside(caller, name);
}

static void *lock_targets[CALL_COUNT];

/* libc's are found once, so that a signal handler or an allocator can call them without the loader. */
__attribute__((constructor)) static void find_lock_targets(void) {
    for (size_t index = 0; index < CALL_COUNT; index++)
        if (rows[index].interface == LOCK) STORE(lock_targets[index], next_symbol(rows[index].name));
}

static OUT_OF_LINE void *target_for(size_t index, const void *caller) {
    static PER_THREAD struct binding {
        void *target, *library;
        uint64_t unloads;
    } bindings[CALL_COUNT];
    if (LOAD(lock_targets[index])) return LOAD(lock_targets[index]);
    struct binding *last = &bindings[index], now = {NULL, object_at(caller), unload_count};
    if (last->target && last->library == now.library && last->unloads == now.unloads) return last->target;
    int error = errno;
    now.target = sole_definition(rows[index].name);
    if (!now.target) now.target = bound_for(caller, rows[index].name);
    if (!now.target) now.target = any_symbol(rows[index].name); /* A tail call hides the true caller. */
    *last = now;
    errno = error;
    return now.target;
}

#define AS_EXPORT(symbol, interface, handle)                                                    \
    EXPORT word exported_##symbol(SIX_WORDS) __asm__(#symbol);                                  \
    word exported_##symbol(SIX_WORDS) {                                                         \
        void *caller = __builtin_return_address(0);                                             \
        return run_watched_call(a, b, c, d, e, f, INDEX_##symbol, target_for(INDEX_##symbol, caller), caller); \
    }
EACH_CALL(AS_EXPORT)

/* A process can hold several copies of a library, so each function that dlsym finds gets a relay of its own. */
#define EIGHT(X, prefix) X(prefix##0) X(prefix##1) X(prefix##2) X(prefix##3) X(prefix##4) X(prefix##5) X(prefix##6) X(prefix##7)
#define SIXTY_FOUR(X, prefix)                                                         \
    EIGHT(X, prefix##0) EIGHT(X, prefix##1) EIGHT(X, prefix##2) EIGHT(X, prefix##3) \
    EIGHT(X, prefix##4) EIGHT(X, prefix##5) EIGHT(X, prefix##6) EIGHT(X, prefix##7)
#define EACH_RELAY(X) SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01) /* In octal. */

static _Atomic word routes[128]; /* A target, above its row's index in the low byte. */

#define AS_RELAY(number)                                                                              \
    static word relay_##number(SIX_WORDS) {                                                           \
        word route = routes[number];                                                                  \
        return run_watched_call(a, b, c, d, e, f, route & 0xFF, (void *)(route >> 8), __builtin_return_address(0)); \
    }
EACH_RELAY(AS_RELAY)

#define AS_RELAY_NAME(number) relay_##number,
static word (*const relays[COUNT(routes)])(SIX_WORDS) = {EACH_RELAY(AS_RELAY_NAME)};

static void *relay_to(size_t index, void *target) {
    word route = ((word)target << 8) | index;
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

static OUT_OF_LINE void *watched_symbol(void *handle, size_t index, const void *caller) {
    const char *name = rows[index].name;
    void *target = real_dlsym(handle, name);
    if (is_ours(target)) {
        target = handle == RTLD_DEFAULT ? bound_for(caller, name) : next_symbol(name);
        if (!target) return real_dlsym(RTLD_NEXT, name); /* Fails, and leaves dlerror its message. */
    }
    return target && is_watching() ? relay_to(index, target) : target;
}

/* For ctypes and other callers that look in one library, past us. It also keeps our symbols from being found
 * where the library that they stand for is absent. */
EXPORT void *dlsym(void *handle, const char *name) {
    if (handle != RTLD_NEXT) {
        void *caller = __builtin_return_address(0);
        for (size_t index = 0; index < CALL_COUNT; index++)
            if (*name == *rows[index].name && !strcmp(name, rows[index].name))
                return watched_symbol(handle, index, caller);
        if (is_memory_symbol(name)) return memory_symbol(handle, name, caller);
    }
    /* This must compile to a jump: the answer depends on who is seen to be asking. */
    return libc_dlsym()(handle, name);
}
