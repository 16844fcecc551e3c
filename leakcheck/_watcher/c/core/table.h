/* The table of interfaces and their watched calls. Each file in interfaces/ adds its own rows, which the linker
 * gathers, so watching another interface takes one new file there and no other change. hip.c is a short example. */
#pragma once

struct call;
/* Passes a call on with `forward`, notes what it acquired or released, and returns its result. */
typedef word handler(struct call *call);

#define UNKNOWN_WORK UINTPTR_MAX /* What `work_done` returns when it cannot tell. */

/* One kind of thing that a library hands out. Handles of different interfaces never meet. */
struct interface {
    const char *name, *noun;        /* Reports say "block (MPI)". */
    bool (*succeeded)(word result); /* Reads a status. Without it, an int of 0 is success. */
    /* Where closing releases: counts the work that a handle's context has been given. It is called under the lock. */
    word (*work_done)(word handle, bool is_loss);
    int shut_down_status; /* What a release returns once the library has shut down, or 0. */
    bool handle_is_address;
    bool allocates;         /* The handle is memory from the library, so releasing it is a kind of free. */
    bool checks_releases;   /* The library refuses a bad release, so one that it accepts is of something unwatched. */
    bool closing_releases;  /* Closing a context releases what is left in it, which is legal. */
    bool closing_is_unsure; /* What looks like the last close may not be, as a later release that succeeds proves. */
    bool ends_with_mapping; /* The kernel releases it when its memory is unmapped, which is legal. */
    bool fails_with_null;
    bool is_in_libc;
};

struct watched_call {
    const char *name;
    const struct interface *interface;
    handler *handle;
    const struct watched_call *substitute;
    void *libc_target;
};

struct watched_system_call {
    long number;
    const struct interface *interface;
    handler *handle;
};

/* The stated alignment keeps the compiler from padding between rows. */
#define ROW_OF(table) __attribute__((section(#table), used, aligned(8)))
#define DECLARE_TABLE(type, table) extern type __start_##table[] HIDDEN, __stop_##table[] HIDDEN
#define FOR_ROWS(row, table) for (__auto_type row = &__start_##table[0]; row != __stop_##table; row++)
#define ROW_NUMBER(row, table) (((word)(row) - (word)__start_##table) / sizeof *(row))
DECLARE_TABLE(const struct interface, interfaces);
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

/* The ledger's number for an interface. */
static inline uint32_t interface_number(const struct interface *interface) { return ROW_NUMBER(interface, interfaces) + 1; }
