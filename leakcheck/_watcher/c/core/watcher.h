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

#include "interfaces/calls.h"

#define EXPORT __attribute__((visibility("default")))
#define LIKELY(condition) __builtin_expect(!!(condition), true)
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

#define AS_IDENTIFIER(identifier, name) identifier,
enum interface { NO_INTERFACE, EACH_INTERFACE(AS_IDENTIFIER) };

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
struct state {
    pthread_mutex_t mutex;
    sigset_t signals;
    uint64_t version; /* Odd while the lock is held. */
    char *spare, *spare_end;

    char stem[PATH_MAX];
    RecordTableHeader *table;
    size_t table_bytes;
    bool is_broken;
    struct node *events, *sites;
    uint32_t site_count;
    uint64_t site_memo[1024]; /* A stack's hash, with its site in the low bits. */

    struct node *by_handle, *by_range, *past_by_handle, *credits, *code;
    struct holding *unused;
    struct credit *unused_credits;
    uint64_t serial;
    bool has_held, inherited_holdings;
    size_t next_past_release;
    struct past_release past_releases[2048];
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

/* ledger.c: the journal and the record table. Call these under the lock. */
void ledger_fail(int error);
uint32_t ledger_site(const struct text *frames);
uint32_t ledger_add(enum interface interface, word address, word nbytes, uint32_t site);
void ledger_resize(uint32_t slot, word address, word nbytes);
void ledger_end(uint32_t slot);
struct event {
    int what;
    enum interface interface;
    uint32_t site, made_site, released_site;
    word address, nbytes;
};
uint32_t ledger_event(struct event event);
void ledger_retract(uint32_t slot);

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

/* entry.c: one watched call, from its start to its return. */
struct call {
    const char *name;
    enum interface interface;
    void *target, *caller;
    word arguments[6];
    bool is_counted; /* What it acquires is not already counted, by an outer call or by mpool. */
    bool is_excused; /* What it releases may have been acquired uncounted. */
    uint32_t site;
    int error;
    struct call *outer;
    word checksum;
};
typedef word handler(struct call *call);
#define AS_HANDLER(symbol, interface, handle) handler handle;
EACH_CALL(AS_HANDLER)
bool is_inside_a_call(void);
void enter(struct call *call);
word forward(struct call *call);
void leave(struct call *call);

/* stacks.c and cpython.c: call stacks. Never call these under the lock, except python_frames_note. */
uint32_t site_of(struct call *call);
const char *python_frames_note(void);
bool python_is_running(void);
bool python_is_exiting(void);
bool is_in_python(word address);
uint64_t python_hash(uint64_t hash);
void put_python_frames(struct text *text);

/* holdings.c: what is registered now. A grant is what a call returned, and a holding is our record of it. */
struct grant {
    word handle, contexts[2];
    word address, nbytes; /* The address is 0 for memory that is not the process's. */
    bool is_placeholder;  /* It has a handle, but no memory that could leak. */
};
struct holding {
    struct node by_handle, by_range;
    struct holding *next;
    struct grant grant;
    enum interface interface;
    uint32_t site, slot; /* The slot is 0 if it is not in the table. */
    uint64_t serial;     /* Orders the calls that made holdings. */
    void *maker, *provider;
    const struct call *released_by; /* A release that is in flight. */
    bool lost_memory, lost_context, lost_library;
};
/* Over a list of holdings, any of which the body may end. */
#define FOR_EACH(name, list) \
    for (struct holding *name = (list), *rest; name && (rest = name->next, true); name = rest)
/* These take the lock. */
void lock_for(struct call *call); /* Numbers the call's stack first, and returns with the lock held. */
void acquire(struct call *call, struct grant grant, const struct iovec *parts, size_t count);
uint32_t begin_release(struct call *call, word handle);
void begin_releases(struct call *call, word first_handle, word end_handle);
bool finish_releases(struct call *call, word first_handle, word end_handle, bool succeeded);
void close_context(struct call *call, word context);
/* Call these under the lock. */
uint64_t next_serial(void);
void note_acquisition(void);
struct holding *copy_holding(const struct holding *model);
void enroll(struct holding *holding);
void hold(const struct holding *model); /* Enrolls a copy. */
struct holding holding_for(const struct call *call, struct grant grant);
void move_holding(struct holding *holding, word address, word nbytes);
void end_holding(struct holding *holding, uint32_t site);
struct holding *holdings_with(word first_handle, word end_handle);
struct holding *holdings_over(word start, word end);
uint32_t unknown_release(const struct call *call, word handle);
void record_event(int what, const struct holding *holding, uint32_t site);

/* free_filter.c: a summary of what is held. It is changed under the lock, and read without it. */
enum { SMALL_BLOCK = 4096 };
extern struct free_filter {
    word glibc_mask; /* All ones while something is held, if the heap is glibc's. */
    word start, end, smallest;
    word safe_below; /* No block below this size, wherever it lies, contains a holding. */
    /* For each stretch of SMALL_BLOCK bytes, the holdings that a small block which starts there might contain. */
    uint32_t starts[4096];
} free_filter;
static inline uint32_t *starts_near(word address) {
    return &free_filter.starts[(address / SMALL_BLOCK) % COUNT(free_filter.starts)];
}
void free_filter_add(const struct holding *holding);
void free_filter_remove(const struct holding *holding);
void free_filter_tighten(void);

/* interfaces/locks.c and unloading.c. Call these under the lock. */
void cut_lock(struct holding *holding, word start, word end, uint32_t site);
struct holding *lift_locks(word start, word end, uint32_t site);
void put_locks_back(struct holding *lifted, word moved_by);
void remember_code(const void *address);

/* memory.c */
extern bool is_glibc_heap;
void find_memory_functions(void);
void *memory_symbol(void *handle, const char *name, const void *caller);
bool is_memory_symbol(const char *name);

#pragma GCC visibility pop
