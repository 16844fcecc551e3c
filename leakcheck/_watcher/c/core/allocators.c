/* Sees the blocks that never pass through our `free`: AddressSanitizer, jemalloc and tcmalloc have an operator
 * delete of their own, and one that is linked into the program has its own `free` too.
 *
 * Exporting operator delete would be unsafe. A plug-in may bring its own, and after a tail call we could not tell
 * whose was meant. So this uses the hook that each of these allocators offers. A hook slows its allocator, and is
 * therefore installed only once something is registered. */
#include "core/watcher.h"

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
    if (is_below_a_holding(block) && __sanitizer_get_ownership(block))
        check_hooked_free(hooked_call, __sanitizer_get_ownership, block, __sanitizer_get_allocated_size(block));
}

static void on_tcmalloc_free(const void *block) {
    if (is_below_a_holding(block)) check_hooked_free(hooked_call, tc_malloc_size, block, tc_malloc_size(block));
}

static void on_jemalloc_free(void *extra, int way, const void *block, word *arguments) {
    if (is_below_a_holding(block)) check_hooked_free(hooked_call, sallocx, block, sallocx(block, 0));
}

/* Looking up jemalloc's setting takes locks that it holds while it calls the program's own extent hooks, and those
 * may register memory. So it is done now. */
__attribute__((constructor)) static void find_allocator(void) {
    size_t length = COUNT(jemalloc_path);
    if (mallctlnametomib && sallocx && !mallctlnametomib("experimental.hooks.install", jemalloc_path, &length))
        jemalloc_path_length = length;
    if (!__sanitizer_get_ownership && !tc_malloc_size && !jemalloc_path_length) return;
    __atomic_store_n(&hooked_call, is_ours(real_dlsym(RTLD_DEFAULT, "free")) ? HOOKED_DELETE : HOOKED_FREE, __ATOMIC_RELEASE);
}

void hook_allocator(void) {
    static atomic_flag is_hooked = ATOMIC_FLAG_INIT;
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
