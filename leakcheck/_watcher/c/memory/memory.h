/* Sees memory go: through free, delete, realloc, munmap and mremap. */
#pragma once

#include "holdings/holdings.h"

static inline bool is_below_a_holding(const void *block) { return block && (word)block < held_end(); }
static inline bool may_matter(const void *block) { return block && (LOAD(has_buffers) || is_below_a_holding(block)); }
void expect_buffers(void);
void hook_allocator(void); /* Call it before a counted holding is made, and not under the lock. */
void check_hooked_free(const char *name, void *target, const void *block, size_t nbytes);
void check_returned_block(const struct call *call, word address, word nbytes);
int watch_unmap(const char *name, void *target, int (*unmap)(void *, size_t), void *address, size_t nbytes);
void check_block(const char *name, void *target, void *block);
void check_doubtful_frees(void);
extern bool has_size_classes;
void *memory_symbol(void *handle, const char *name, const void *caller);
bool is_memory_symbol(const char *name);
