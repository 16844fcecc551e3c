/* Sees the blocks that never pass through our `free`: AddressSanitizer, jemalloc and tcmalloc have an operator
 * delete of their own, and one that is linked into the program has its own `free` too.
 *
 * Exporting operator delete would be unsafe. A plug-in may bring its own, and after a tail call we could not tell
 * whose was meant. So where jemalloc or tcmalloc is the library behind `free`, its own definitions are redirected, and
 * the loader still decides who gets them. Otherwise this uses the hook that each of these allocators offers. A hook
 * makes its allocator several times slower, and is therefore installed only once something is registered. */
#include "memory/memory.h"

typedef void block_hook(const void *block);
int __sanitizer_install_malloc_and_free_hooks(void (*)(const void *, size_t), block_hook *) IF_LOADED;
int __sanitizer_get_ownership(const void *block) IF_LOADED;
size_t __sanitizer_get_allocated_size(const void *block) IF_LOADED;
int MallocHook_AddDeleteHook(block_hook *hook) IF_LOADED;
size_t tc_malloc_size(const void *block) IF_LOADED;
int mallctlnametomib(const char *name, size_t *path, size_t *length) IF_LOADED;
int mallctlbymib(const size_t *path, size_t length, void *answer, size_t *answer_size, void *value, size_t size) IF_LOADED;
size_t sallocx(const void *block, int flags) IF_LOADED;

static const char *hooked_call;
static size_t jemalloc_path[4], jemalloc_path_length;

static void ignore_allocation(const void *block, size_t nbytes) {}

static void on_sanitizer_free(const void *block) {
    if (may_matter(block) && __sanitizer_get_ownership(block))
        check_hooked_free(hooked_call, __sanitizer_get_ownership, block, __sanitizer_get_allocated_size(block));
}

static void on_tcmalloc_free(const void *block) {
    if (may_matter(block)) check_hooked_free(hooked_call, tc_malloc_size, block, tc_malloc_size(block));
}

static void on_jemalloc_free(void *extra, int way, const void *block, word *arguments) {
    if (may_matter(block)) check_hooked_free(hooked_call, sallocx, block, sallocx(block, 0));
}

/* Each takes the block, and at most two more words. */
#define BOTH_DELETES(X, rest) X(_ZdlPv##rest, "operator delete") X(_ZdaPv##rest, "operator delete")
#define EACH_FREE(X)                                                                                         \
    BOTH_DELETES(X, ) BOTH_DELETES(X, m) BOTH_DELETES(X, RKSt9nothrow_t) BOTH_DELETES(X, St11align_val_t)    \
    BOTH_DELETES(X, mSt11align_val_t) BOTH_DELETES(X, St11align_val_tRKSt9nothrow_t)                         \
    X(dallocx, "dallocx") X(sdallocx, "sdallocx") X(tc_free, "tc_free") X(tc_free_sized, "tc_free_sized")    \
    X(tc_delete, "tc_delete") X(tc_deletearray, "tc_deletearray")
#define AS_INDEX(symbol, title) INDEX_##symbol,
enum { EACH_FREE(AS_INDEX) FREE_COUNT };
static struct redirection frees[FREE_COUNT];
typedef void free_function(void *block, word second, word third);

static OUT_OF_LINE void check_and_pass_on(void *block, word second, word third, const char *title, free_function *original) {
    check_block(title, original, block);
    original(block, second, third);
}

#define AS_REPLACEMENT(symbol, title)                                                                  \
    static void replace_##symbol(void *block, word second, word third) {                               \
        free_function *original = LOAD(frees[INDEX_##symbol].original);                                \
        if (LIKELY((!held_end() || is_harmless(block)) && !LOAD(has_buffers)))                         \
            return original(block, second, third);                                                     \
        check_and_pass_on(block, second, third, title, original);                                      \
    }
EACH_FREE(AS_REPLACEMENT)

#define AS_REDIRECTION(symbol, title) {#symbol, replace_##symbol},
static struct redirection frees[FREE_COUNT] = {EACH_FREE(AS_REDIRECTION)};

static bool redirect_frees(void) {
    const struct link_map *heap = object_at(real_dlsym(RTLD_NEXT, "free"));
    if (!heap || (heap != object_at(sallocx) && heap != object_at(tc_malloc_size))) return false;
    STORE(has_size_classes, true);
    return redirect(heap, frees, FREE_COUNT);
}

/* Looking up jemalloc's setting takes locks that it holds while it calls the program's own extent hooks, and those
 * may register memory. So it is done now. */
__attribute__((constructor)) static void find_allocator(void) {
    size_t length = COUNT(jemalloc_path);
    if (mallctlnametomib && sallocx && !mallctlnametomib("experimental.hooks.install", jemalloc_path, &length))
        jemalloc_path_length = length;
    if (!__sanitizer_get_ownership && !tc_malloc_size && !jemalloc_path_length) return;
    bool has_our_free = is_ours(real_dlsym(RTLD_DEFAULT, "free"));
    if (!is_watching() || (has_our_free && redirect_frees())) return;
    __atomic_store_n(&hooked_call, has_our_free ? HOOKED_DELETE : HOOKED_FREE, __ATOMIC_RELEASE);
}

void hook_allocator(void) {
    static atomic_flag is_hooked = ATOMIC_FLAG_INIT;
    if (!LOAD(is_glibc_heap)) check_doubtful_frees(); /* Only glibc's blocks can be sized without a call. */
    if (!__atomic_load_n(&hooked_call, __ATOMIC_ACQUIRE) || atomic_flag_test_and_set(&is_hooked)) return;
    if (__sanitizer_install_malloc_and_free_hooks && __sanitizer_get_ownership && __sanitizer_get_allocated_size)
        __sanitizer_install_malloc_and_free_hooks(ignore_allocation, on_sanitizer_free);
    if (MallocHook_AddDeleteHook && tc_malloc_size) MallocHook_AddDeleteHook(on_tcmalloc_free);
    if (jemalloc_path_length) {
        struct {
            void *allocated, *freed, *expanded, *extra;
        } hooks = {.freed = on_jemalloc_free};
        void *handle;
        mallctlbymib(jemalloc_path, jemalloc_path_length, &handle, &(size_t){sizeof handle}, &hooks, sizeof hooks);
    }
}
