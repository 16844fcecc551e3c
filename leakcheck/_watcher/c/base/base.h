/* The watcher: a preloaded library that writes down what a program registers, and what happens to it.
 * It passes every call on unchanged and judges nothing; judge.py does that. build.py supplies the
 * ledger's layout and constants, from their one declaration in Python.
 *
 * Each folder is a layer with one header, and uses only the layers below it: tools/check_layers.py has their order.
 * This is the lowest. It has what needs no run to belong to: system calls, text and the dynamic loader. */
#pragma once

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>
#include <unwind.h>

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
#define HOT_PATH __attribute__((flatten)) /* All that it calls is inlined, except what is OUT_OF_LINE. */
/* Any other model of thread-local storage may call malloc at a variable's first use. */
#define PER_THREAD _Thread_local __attribute__((tls_model("initial-exec")))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CONTAINER_OF(pointer, type, field) ((type *)((char *)(pointer) - offsetof(type, field)))
/* Relaxed atomic accesses, for whatever a thread may read without the lock. */
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)

/* So that our variables are not reached through a table. It lasts to the end, so system headers belong above. */
#pragma GCC visibility push(hidden)

typedef uintptr_t word;
_Static_assert(sizeof(word) == 8, "the watcher needs a 64-bit platform");
#define SIX_WORDS word a, word b, word c, word d, word e, word f
#define ALL_WORDS SIX_WORDS, word g, word h, word i, word j, word k, word l, word m
enum { MAX_ARGUMENTS = 13 };
#define ARGUMENTS(...) (word[MAX_ARGUMENTS]){__VA_ARGS__}

/* A table whose rows the linker gathers from every file. That is also how a layer calls the ones above it.
 * The stated alignment keeps the compiler from padding between rows. */
#define ROW_OF(table) __attribute__((section(#table), used, aligned(8)))
#define DECLARE_TABLE(type, table) extern __typeof__(type) __start_##table[] HIDDEN, __stop_##table[] HIDDEN
#define FOR_ROWS(row, table) for (__auto_type row = &__start_##table[0]; row != __stop_##table; row++)
#define ROW_NUMBER(row, table) (((word)(row) - (word)__start_##table) / sizeof *(row))
typedef void action(void);
#define ADD_ROW(table, function) static __typeof__(function) *const table##_##function ROW_OF(table) = function;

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

/* The hash of GNU's symbol tables. */
static inline uint32_t hash_name(const char *name) {
    uint32_t hash = 5381;
    for (; *name; name++) hash = hash * 33 + (unsigned char)*name;
    return hash;
}

/* A sanitizer that is linked into the program calls dlsym before its own strcmp works. */
static inline bool is_same(const char *one, const char *other) {
    while (*one && *one == *other) one++, other++;
    return *one == *other;
}

/* kernel.c. Our own system calls go past our own syscall(). */
void *next_syscall(void);
#define kernel(...) ((long (*)(long, ...))next_syscall())(__VA_ARGS__)
/* Another preloaded library may make these up, and the command knows a process by the ids in /proc. */
static inline pid_t own_pid(void) { return kernel(SYS_getpid); }
static inline pid_t parent_pid(void) { return kernel(SYS_getppid); }
void *map_memory(size_t nbytes);
extern word page_bytes;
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
void put_escape(struct text *text, uint32_t code_point);
__attribute__((format(printf, 2, 3))) void put_json(struct text *text, const char *format, ...);
void put_file(struct text *text, const char *path);
void discard(struct text *text);
char *write_number(char *end, uint64_t number);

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
void *definition_beside(const void *address, const char *name);
struct extent extent_around(word address);
struct redirection {
    const char *name;
    void *replacement, *original;
};
bool redirect(const struct link_map *owner, struct redirection *rows, size_t count);
struct corrections {
    bool (*is_watched)(const char *name);
    void (*note_old_version)(const char *path); /* Without it, only weak references are corrected. */
    const struct link_map *only;
};
void correct_references(struct corrections how);
