/* The watcher: a preloaded library that writes down what a program registers, and what happens to it.
 * It passes every call on unchanged and judges nothing; judge.py does that. build.py supplies the
 * ledger's layout and constants, from their one declaration in Python.
 *
 * One lock guards its records. Signals are blocked under it, and it is never held across the program's code or memory,
 * the allocator, the loader or a cancellation point, so any thread or handler may wait for it. All that it
 * guards is in `struct state`, which the kernel wipes in a forked child. */
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden")))
#define IF_LOADED __attribute__((weak, visibility("default")))
#define LIKELY(condition) __builtin_expect(!!(condition), true)
#ifdef __clang__ /* gcc makes these jumps unasked. */
#if __has_attribute(musttail)
#define TAIL_CALL __attribute__((musttail))
#endif
#endif
#ifndef TAIL_CALL
#define TAIL_CALL
#endif
#define OUT_OF_LINE __attribute__((noinline))
/* Any other model of thread-local storage may call malloc at a variable's first use. */
#define PER_THREAD _Thread_local __attribute__((tls_model("initial-exec")))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CONTAINER_OF(pointer, type, field) ((type *)((char *)(pointer) - offsetof(type, field)))
/* Relaxed atomic accesses, for whatever a thread may read without the lock. */
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)

#pragma GCC visibility push(hidden) /* So that our variables are not reached through a table. */

typedef uintptr_t word;
_Static_assert(sizeof(word) == 8, "the watcher needs a 64-bit platform");
#define SIX_WORDS word a, word b, word c, word d, word e, word f

#include "core/table.h"

static inline uint64_t hash_word(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15u;
    hash = (hash ^ (hash >> 32)) * 0xD6E8FEB86659FD93u;
    return hash ^ (hash >> 29);
}

static inline uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size) {
    for (size_t at = 0; at < size; at += 8) {
        uint64_t value = 0;
        memcpy(&value, (const char *)bytes + at, size - at < 8 ? size - at : 8);
        hash = hash_word(hash, value);
    }
    return hash_word(hash, size);
}

/* A sanitizer that is linked into the program calls dlsym before its own strcmp works. */
static inline bool is_same(const char *one, const char *other) {
    while (*one && *one == *other) one++, other++;
    return *one == *other;
}

/* tree.c: sets of intervals. Nodes are never unmapped, so a search that races with a change cannot fault. */
struct node {
    word start, end, reach; /* `reach` is the greatest end in this subtree. */
    struct node *left, *right;
};
typedef bool visitor(struct node *node, void *context);
void tree_insert(struct node **root, struct node *node, word start, word end);
void tree_remove(struct node **root, struct node *node);
struct node *tree_find(struct node *root, word key);
bool tree_search(struct node *root, word start, word end, visitor *stop_at, void *context);

/* process.c: settings, state and the lock. */
struct past_release { /* A recent release. */
    struct node by_handle;
    uint32_t made_site, site;
    word nbytes;
};
struct numbered { /* A site or an event, by the hash of what it says. */
    struct node by_hash;
    uint32_t number;
    struct numbered *next;
};
struct state {
    pthread_mutex_t mutex;
    sigset_t signals;
    uint64_t version; /* Odd while the lock is held. */
    char *spare, *spare_end;

    char stem[PATH_MAX];
    RecordTableHeader *table;
    size_t table_bytes, journal_bytes, kept_journal_bytes;
    bool is_broken;
    struct node *events, *sites;
    struct numbered *unused_numbers;
    uint32_t site_count;
    uint64_t generation; /* Counts the times that unused sites were forgotten. */
    uint64_t site_memo[1024]; /* A stack's hash, with its site in the low bits. */

    struct node *by_handle, *by_range, *past_by_handle, *credits, *code;
    struct holding *unused;
    struct credit *unused_credits;
    uint64_t serial;
    pid_t holder; /* This process, once it has held something. */
    bool inherited_holdings;
    size_t lifts; /* Calls of mremap in flight that have lifted locks. */
    size_t next_past_release;
    struct past_release past_releases[2048];

    atomic_int python_readers; /* Threads that are reading their Python frames. The lock does not guard it. */
};
extern struct state *state;
extern char run_folder[PATH_MAX - 128];
extern size_t num_callers;
extern word page_bytes;
bool is_watching(void);
void lock(void);
void unlock(void);
void *map_memory(size_t nbytes);
void *allocate(size_t nbytes); /* Returns zeroed memory that is never freed. Call it under the lock. */
/* An alignment is a power of two. */
static inline word align_down(word value, word alignment) { return value & ~(alignment - 1); }
static inline word align_up(word value, word alignment) { return align_down(value + alignment - 1, alignment); }
static inline word page_floor(word address) { return align_down(address, page_bytes); }
static inline word page_ceiling(word address) { return align_up(address, page_bytes); }

/* system_calls.c. Our own system calls go past our own syscall(). */
void *next_syscall(void);
#define kernel(...) ((long (*)(long, ...))next_syscall())(__VA_ARGS__)

/* board.c, programs.c and exit.c */
bool open_board(void);
void post_note(char letter, const char *path);
void post_counted_exit(void);
void remember_run_variables(void);
long launch_by_system_call(long number, word a, word b, word c, word d, word e);
extern bool is_sandboxed;

/* text.c: a growing buffer that needs no malloc. */
struct text {
    char *bytes;
    size_t size, capacity;
    bool failed;
};
void put_bytes(struct text *text, const void *bytes, size_t size);
void put(struct text *text, const char *literal);
void put_number(struct text *text, uint64_t number);
void put_escape(struct text *text, uint32_t code_point);
void put_string(struct text *text, const char *string);
void put_file(struct text *text, const char *path);
void discard(struct text *text);
char *write_number(char *end, uint64_t number);

/* ledger.c and sites.c: the journal and the record table. Call these under the lock. */
void ledger_fail(int error);
bool open_ledger(void);
void append_to_journal(struct text *lines);
void rewrite_journal(bool (*keeps)(const char *line, const void *context), const void *context);
struct numbered *intern(struct node **root, uint64_t hash);
void forget_number(struct node **root, struct numbered *entry);
uint32_t number_site(const struct text *frames);
Record *record_at(uint32_t slot);
struct holding;
uint32_t ledger_add(const struct holding *holding);
void ledger_resize(uint32_t slot, word nbytes);
void ledger_end(uint32_t slot);
struct event {
    int what;
    const struct interface *interface;
    uint32_t site, made_site, released_site;
    word address, nbytes;
};
uint32_t ledger_event(struct event event);
void ledger_retract(uint32_t slot);
EXPORT int64_t leakcheck_watcher_pinned_bytes(void);

/* loader.c and definitions.c: the dynamic loader. Never call these under the lock. */
struct extent {
    word start, end;
};
typedef void *dlsym_function(void *handle, const char *name);
typedef int dlclose_function(void *handle);
extern _Atomic uint64_t unload_count;
bool is_ours(const void *address);
struct link_map *object_at(const void *address);
dlsym_function *libc_dlsym(void);
dlclose_function *next_dlclose(void);
void *real_dlsym(void *handle, const char *name);
void *symbol_beside(const void *address, const char *name);
void *next_symbol(const char *name);
void *any_symbol(const char *name);
int each_library(int (*visit)(struct dl_phdr_info *, size_t, void *), void *context);
void *sole_definition(const char *name);
struct extent extent_around(word address);
struct redirection {
    const char *name;
    void *replacement, *original;
};
bool redirect(const struct link_map *owner, struct redirection *rows, size_t count);

/* entry.c: one watched call, from its start to its return. */
struct call {
    const char *name;
    const struct interface *interface;
    void *target, *caller;
    word arguments[6];
    const struct watched_system_call *system_call; /* This is NULL unless the target is syscall(). */
    bool is_counted; /* What it acquires is not already counted, by an outer call or by mpool. */
    bool is_excused; /* What it releases may have been acquired uncounted. */
    uint32_t site;
    uint64_t generation; /* Of the site's number. */
    bool is_late; /* The library answered that it has already shut down. */
    int error;
    struct call *outer;
    word checksum;
};
/* One name for a function calls another, or a runtime calls its driver. */
static inline bool is_repeat(const struct call *call) { return call->outer && call->outer->interface == call->interface; }
/* mpool made the call, and has a table of its own. */
static inline bool is_self_recorded(const struct call *call) { return !call->is_counted && !call->outer; }
bool is_inside_a_call(void);
void enter(struct call *call);
word forward(struct call *call);
void leave(struct call *call);
word run_call(struct call *call, handler *handle);
word call_by_symbol(SIX_WORDS, struct watched_call *row, void *caller);
void *relay_to(const struct watched_call *row, void *target);

/* handlers.c */
handler on_release, on_release_if_held, on_close, on_lookup;
bool succeeded(const struct call *call, word result);
word release(struct call *call, word handle);
void hold_memory(struct call *call, word address, word nbytes, word context); /* Where the address is the handle. */

/* stacks.c and cpython.c: call stacks. Never call these under the lock, except python_frames_note. */
void lock_with_site(struct call *call); /* Numbers the call's stack, and returns with the lock held. */
const char *python_frames_note(void);
bool python_is_running(void);
bool python_is_exiting(void);
void wait_for_python_readers(void);
bool is_in_python(word address);
uint64_t python_hash(uint64_t hash);
void put_python_frames(struct text *text);

/* holdings.c: what is registered now. A grant is what a call returned, and a holding is our record of it. */
enum { ANY_CONTEXT = 0 };
struct grant {
    word handle, contexts[2];
    word address, nbytes; /* The address is 0 for memory that is not the process's. */
    bool is_placeholder;  /* It has a handle, but no memory that could leak. */
    bool is_block;        /* The library allocated the memory. */
    word parent;          /* The handle of what it is attached to, and ends with. */
};
struct holding {
    struct node by_handle, by_range;
    struct holding *next;
    struct grant grant;
    const struct interface *interface;
    uint32_t site, slot; /* The slot is 0 if it is not in the table. */
    uint32_t loss;       /* The slot of the event in which it first lost its memory or its context. */
    word work_at_loss;
    uint64_t serial;     /* Orders the calls that made holdings. */
    void *maker, *provider;
    const struct call *released_by; /* A release that is in flight. */
    bool ends_with_mapping; /* The interface's trait. A search without the lock must follow no pointer of ours. */
    bool lost_memory, lost_library;
};
/* Over a list of holdings, any of which the body may end. */
#define FOR_EACH(name, list) \
    for (struct holding *name = (list), *rest; name && (rest = name->next, true); name = rest)
/* These take the lock. */
void lock_for(struct call *call); /* Like lock_with_site, but it takes no stack for an uncounted call. */
bool is_held(const struct interface *interface, word handle);
void acquire(struct call *call, struct grant grant, const struct iovec *parts, size_t count);
uint32_t begin_release(struct call *call, word handle);
void begin_releases(struct call *call, word first_handle, word end_handle);
bool finish_releases(struct call *call, word first_handle, word end_handle, bool succeeded);
void close_handles(struct call *call, const struct interface *interface, word context, word first_handle, word end_handle);
void close_context(struct call *call, const struct interface *interface, word context);
/* Call these under the lock. */
uint64_t next_serial(void);
void note_acquisition(void);
struct holding *copy_holding(const struct holding *model);
void enroll(struct holding *holding);
void hold(const struct holding *model); /* Enrolls a copy. */
struct holding holding_for(const struct call *call, struct grant grant);
void move_holding(struct holding *holding, word address, word nbytes);
void rename_holding(struct holding *holding, word handle);
void end_holding(struct holding *holding, uint32_t site);
struct holding *holdings_with(word first_handle, word end_handle);
struct holding *holdings_over(word start, word end);
uint32_t unknown_release(const struct call *call, word handle);
uint32_t record_event(int what, const struct holding *holding, uint32_t site);
void record_loss(int what, struct holding *holding, uint32_t site);

/* free_filter.c: a summary of what is held. It is changed under the lock, and read without it. */
enum { SMALL_BLOCK = 4096 };
extern struct free_filter {
    word glibc_mask; /* All ones while something is held, if the heap is glibc's. */
    word minus_start, minus_end; /* Negated, so that a heap checker does not take them for pointers. */
    word smallest;
    word safe_below; /* No block below this size, wherever it lies, contains a holding. */
    /* For each stretch of SMALL_BLOCK bytes, the holdings that a small block which starts there might contain. */
    uint32_t starts[4096];
    word era;                   /* This changes with each new holding, and so empties `harmless`. */
    word harmless[1 << 13];     /* Stretches in which no block contains a holding, each added to its era. */
} free_filter;
static inline word held_start(void) { return -LOAD(free_filter.minus_start); }
static inline word held_end(void) { return -LOAD(free_filter.minus_end); }
static inline uint32_t *starts_near(word address) {
    return &free_filter.starts[(address / SMALL_BLOCK) % COUNT(free_filter.starts)];
}
static inline word *harmless_entry(word block) { return &free_filter.harmless[block / SMALL_BLOCK % COUNT(free_filter.harmless)]; }
static inline bool is_harmless(const void *block) {
    return LOAD(*harmless_entry((word)block)) == (word)block / SMALL_BLOCK + LOAD(free_filter.era);
}
void free_filter_add(const struct holding *holding);
void free_filter_remove(const struct holding *holding);
void free_filter_tighten(void);

/* interfaces/locks.c and unloading.c. Call these under the lock. */
void cut_lock(struct holding *holding, word start, word end, uint32_t site);
struct holding *lift_locks(word start, word end, uint32_t site);
void put_locks_back(struct holding *lifted, word moved_by);
void remember_code(const void *address);

/* interfaces/uring.c */
void before_close(const char *name, void *target, int descriptor);

/* memory.c and allocators.c */
static inline bool is_below_a_holding(const void *block) { return block && (word)block < held_end(); }
void hook_allocator(void);
void check_hooked_free(const char *name, void *target, const void *block, size_t nbytes);
void check_returned_block(const struct call *call, word address, word nbytes);
int watch_unmap(const char *name, void *target, int (*unmap)(void *, size_t), void *address, size_t nbytes);
void check_block(const char *name, void *target, void *block);
void check_every_free(void);
void check_doubtful_frees(void);
extern bool is_glibc_heap, has_size_classes;
void find_memory_functions(void);
void *memory_symbol(void *handle, const char *name, const void *caller);
bool is_memory_symbol(const char *name);

#pragma GCC visibility pop
