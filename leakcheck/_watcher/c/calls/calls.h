/* The ways into a watched call, and the table of them. Each file in interfaces/ adds its own rows, which the linker
 * gathers, so watching another interface takes one new file there and no other change. ucx.c is a short example. */
#pragma once

#include "memory/memory.h"

/* Passes a call on with `forward`, notes what it acquired or released, and returns its result. */
typedef word handler(struct call *call);

struct watched_call {
    const char *name;
    const struct interface *interface;
    handler *handle;
    const struct watched_call *substitute;
    void *libc_target;
    /* For mpi_table.c, whose functions take too many arguments for a relay. */
    const char *signature;
    void *entry;
    struct mpi_binding *bindings;
};

struct watched_system_call {
    long number;
    const struct interface *interface;
    handler *handle;
};

DECLARE_TABLE(struct watched_call, watched_calls);
DECLARE_TABLE(const struct watched_system_call, watched_system_calls);

#define INTERFACE(identifier) static const struct interface identifier ROW_OF(interfaces)

/* Exports `symbol` in front of the library's. It may take at most six integer or pointer arguments. */
#define WATCH(symbol, interface, handle) WATCH_ROW(symbol, interface, handle, NULL)

/* A caller that tests a weak reference to a new function finds ours, even if its library is too old to have it.
 * The call then goes to `older`, which is watched too and takes the same arguments. */
#define WATCH_NEWER(symbol, older, interface, handle) WATCH_ROW(symbol, interface, handle, &row_##older)

#define WATCH_ROW(symbol, interface, handle, substitute)                                                       \
    static struct watched_call row_##symbol ROW_OF(watched_calls) = {#symbol, &interface, handle, substitute}; \
    EXPORT word exported_##symbol(SIX_WORDS) __asm__(#symbol);                                                 \
    word exported_##symbol(SIX_WORDS) {                                                                        \
        return call_by_symbol(a, b, c, d, e, f, &row_##symbol, __builtin_return_address(0));                   \
    }

/* Watches a system call that is made through libc's syscall(). */
#define WATCH_SYSTEM_CALL(name, interface, handle) \
    static const struct watched_system_call system_row_##name ROW_OF(watched_system_calls) = {SYS_##name, &interface, handle};

/* entry.c */
word forward(struct call *call);
word run_call(struct call *call, handler *handle);
word call_by_symbol(SIX_WORDS, struct watched_call *row, void *caller);
void *target_for(const char *name, const void *caller);
word leaving_no_trace(word result);
void *relay_to(const struct watched_call *row, void *target);

/* handlers.c */
handler on_release, on_release_if_held, on_close, on_lookup;
bool succeeded(const struct call *call, word result);
void acquire(struct call *call, struct grant grant, const struct iovec *parts, size_t count);
word release(struct call *call, word handle);
void hold_memory(struct call *call, word address, word nbytes, word context); /* Where the address is the handle. */

/* exit.c */
extern bool is_sandboxed;
