/* Sees memory go while it is registered. Every free comes through here, so the usual path takes no lock. */
#include <gnu/libc-version.h>

#include "core/watcher.h"

static void first_free(void *block), free_after_check(void *block);
static void (*next_free)(void *);
static void (*usual_free)(void *) = first_free; /* For a block that the free filter lets through, or cannot size. */
static void *(*next_realloc)(void *, size_t);
static size_t (*next_usable_size)(void *);
static int (*next_munmap)(void *, size_t);
static void *(*next_mremap)(void *, size_t, size_t, int, ...);
bool is_glibc_heap;

__attribute__((constructor)) void find_memory_functions(void) {
    static PER_THREAD bool is_finding; /* dlsym can call free. */
    if (is_finding || __atomic_load_n(&usual_free, __ATOMIC_ACQUIRE) != first_free) return;
    is_finding = true;
    int error = errno;
    STORE(next_realloc, real_dlsym(RTLD_NEXT, "realloc"));
    STORE(next_munmap, real_dlsym(RTLD_NEXT, "munmap"));
    STORE(next_mremap, real_dlsym(RTLD_NEXT, "mremap"));
    void *usable_size = real_dlsym(RTLD_NEXT, "malloc_usable_size"), *found = real_dlsym(RTLD_NEXT, "free");
    if (object_at(usable_size) == object_at(found)) STORE(next_usable_size, usable_size);
    STORE(is_glibc_heap, object_at(found) == object_at(gnu_get_libc_version()));
    STORE(next_free, found);
    __atomic_store_n(&usual_free, is_glibc_heap ? next_free : free_after_check, __ATOMIC_RELEASE);
    errno = error;
    is_finding = false;
}

static void first_free(void *block) {
    find_memory_functions();
    if (LOAD(usual_free) != first_free) free_after_check(block);
}

struct loss {
    int what;
    word start, end;
    uint64_t serial; /* Later holdings are of whatever took the address next. */
};

static bool is_lost(const struct holding *holding, const struct loss *loss) {
    if (LOAD(holding->released_by) || LOAD(holding->serial) > loss->serial) return false;
    if (loss->what == EVENT_UNMAPPED) return LOAD(holding->interface) == LOCK || !LOAD(holding->lost_memory);
    word start = LOAD(holding->by_range.start), end = LOAD(holding->by_range.end);
    if (LOAD(holding->interface) == MPI) return start == loss->start;
    /* A range that was rounded to pages also covers its block's neighbours, which are free to go. */
    bool is_inside = start >= loss->start && end <= loss->end;
    bool is_rounded = start >= page_floor(loss->start) && end <= page_ceiling(loss->end) && end - start > 2 * page_bytes;
    return (is_inside || is_rounded) && !LOAD(holding->lost_memory);
}

static bool stop_if_lost(struct node *node, void *loss) { return is_lost(CONTAINER_OF(node, struct holding, by_range), loss); }

static bool loses_any(struct loss *loss) {
    uint64_t version = __atomic_load_n(&state->version, __ATOMIC_ACQUIRE);
    if (version % 2 == 0) {
        bool found = tree_search(LOAD(state->by_range), loss->start, loss->end, stop_if_lost, loss);
        atomic_thread_fence(memory_order_acquire);
        if (LOAD(state->version) == version) return found;
    }
    lock();
    bool found = tree_search(state->by_range, loss->start, loss->end, stop_if_lost, loss);
    unlock();
    return found;
}

static void lose(struct holding *holding, const struct loss *loss, uint32_t site, bool is_nested) {
    if (holding->interface == MPI && is_nested) return; /* MPI_Finalize may free what is left. */
    if (!holding->lost_memory) record_event(loss->what, holding, site);
    holding->lost_memory = true;
    if (holding->interface == MPI && loss->what == EVENT_FREED)
        end_holding(holding, site);
    else if (holding->interface == LOCK && loss->what == EVENT_UNMAPPED)
        cut_lock(holding, loss->start, loss->end, site);
}

static OUT_OF_LINE void record_loss(const char *name, void *target, const struct loss *loss) {
    /* Python frees its objects in no useful order at exit. What is still registered after that is a leak. */
    if (python_is_exiting()) return;
    int error = errno;
    bool is_nested = is_inside_a_call();
    uint32_t site = site_of(&(struct call){.name = name, .target = target});
    lock();
    FOR_EACH(holding, holdings_over(loss->start, loss->end))
        if (is_lost(holding, loss)) lose(holding, loss, site, is_nested);
    unlock();
    errno = error;
}

static void check(const char *name, void *target, struct loss loss) {
    if (loss.start < loss.end && loses_any(&loss)) record_loss(name, target, &loss);
}

static inline bool nothing_is_held(void) { return !LOAD(free_filter.end); }

/* glibc keeps a block's size, and three flags, in the word before it. Its free is about to read that too. */
static inline size_t glibc_size_word(void *block) { return ((size_t *)block)[-1]; }

static inline size_t size_of(void *block) {
    enum { FLAGS = 7, IS_MAPPED = 2 };
    if (!LOAD(is_glibc_heap)) return LOAD(next_usable_size) ? LOAD(next_usable_size)(block) : 0;
    size_t header = glibc_size_word(block);
    return (header & ~(size_t)FLAGS) - ((header & IS_MAPPED) ? 16 : 8);
}

/* A block of more than a page may be smaller than the range that it was rounded to. */
static inline bool may_hold(void *block) {
    if (!block || (word)block >= LOAD(free_filter.end)) return false;
    size_t size = size_of(block);
    if (size <= SMALL_BLOCK && !LOAD(*starts_near((word)block))) return false;
    if (size < LOAD(free_filter.smallest) && size <= page_bytes) return false;
    return (word)block >= LOAD(free_filter.start) || size > LOAD(free_filter.start) - (word)block;
}

static struct loss loss_of(void *block, uint64_t serial) {
    word start = (word)block, end = start + size_of(block);
    return (struct loss){EVENT_FREED, start, end > start ? end : start + 1, serial};
}

static OUT_OF_LINE void free_after_check(void *block) {
    if (may_hold(block)) check("free", next_free, loss_of(block, UINT64_MAX));
    LOAD(next_free)(block);
}

/* Each test goes the same way for nearly every block, so the processor predicts it. */
EXPORT void free(void *block) {
    if (LIKELY((word)block & LOAD(free_filter.glibc_mask)) &&
        !LIKELY(glibc_size_word(block) < LOAD(free_filter.safe_below)) &&
        !LIKELY(glibc_size_word(block) <= SMALL_BLOCK && !LOAD(*starts_near((word)block))))
        return free_after_check(block);
    LOAD(usual_free)(block);
}

static OUT_OF_LINE void *realloc_with_check(void *block, size_t nbytes) {
    struct loss loss = loss_of(block, LOAD(state->serial));
    void *moved = next_realloc(block, nbytes);
    if ((word)moved != loss.start && (moved || !nbytes)) check("realloc", next_realloc, loss);
    return moved;
}

EXPORT void *realloc(void *block, size_t nbytes) {
    if (!LOAD(next_realloc)) find_memory_functions();
    if (may_hold(block)) return realloc_with_check(block, nbytes);
    return next_realloc(block, nbytes);
}

EXPORT int munmap(void *address, size_t nbytes) {
    if (!LOAD(next_munmap)) find_memory_functions();
    if (nothing_is_held()) return next_munmap(address, nbytes);
    struct loss loss = {EVENT_UNMAPPED, (word)address, page_ceiling((word)address + nbytes), LOAD(state->serial)};
    int result = next_munmap(address, nbytes);
    if (!result) check("munmap", next_munmap, loss);
    return result;
}

static bool stop_at_lock(struct node *node, void *unused) { return CONTAINER_OF(node, struct holding, by_range)->interface == LOCK; }

static struct holding *lifted_locks(word start, word end) {
    struct holding *lifted = NULL;
    int error = errno;
    lock();
    bool has_locks = start < end && tree_search(state->by_range, start, end, stop_at_lock, NULL);
    unlock();
    if (has_locks) {
        uint32_t site = site_of(&(struct call){.name = "mremap", .target = next_mremap});
        lock();
        lifted = lift_locks(start, end, site);
        unlock();
    }
    errno = error;
    return lifted;
}

/* A lock follows its pages. Any other registration stays with the old address. */
EXPORT void *watched_mremap(void *address, size_t nbytes, size_t new_nbytes, int flags, void *wanted) __asm__("mremap");
void *watched_mremap(void *address, size_t nbytes, size_t new_nbytes, int flags, void *wanted) {
    if (!LOAD(next_mremap)) find_memory_functions();
    if (nothing_is_held()) return next_mremap(address, nbytes, new_nbytes, flags, wanted);
    word start = (word)address, kept = page_ceiling(start + (nbytes < new_nbytes ? nbytes : new_nbytes));
    struct holding *lifted = (flags & MREMAP_MAYMOVE) ? lifted_locks(start, kept) : NULL;
    uint64_t serial = LOAD(state->serial);
    void *moved = next_mremap(address, nbytes, new_nbytes, flags, wanted);
    if (lifted) {
        int error = errno;
        lock();
        put_locks_back(lifted, moved == MAP_FAILED ? 0 : (word)moved - start);
        unlock();
        errno = error;
    }
    if (moved == MAP_FAILED) return moved;
    word lost = moved == address ? kept : start;
    check("mremap", next_mremap, (struct loss){EVENT_UNMAPPED, lost, page_ceiling(start + nbytes), serial});
    return moved;
}

bool is_memory_symbol(const char *name) {
    return !strcmp(name, "free") || !strcmp(name, "realloc") || !strcmp(name, "munmap") || !strcmp(name, "mremap");
}

/* UCX, Open MPI and libfabric look these up in order to overwrite their code. They must get libc's: with ours,
 * we would see nothing more, and their caches would miss libc's own unmapping. ctypes only wants to call them. */
OUT_OF_LINE void *memory_symbol(void *handle, const char *name, const void *caller) {
    const struct link_map *asker = object_at(caller);
    bool only_calls = asker && (strstr(asker->l_name, "/_ctypes.") || strstr(asker->l_name, "/_cffi_backend."));
    void *next = real_dlsym(RTLD_NEXT, name), *first = real_dlsym(RTLD_DEFAULT, name), *found = real_dlsym(handle, name);
    if (is_ours(found) && handle == RTLD_DEFAULT) return next;
    return only_calls && found == next && is_ours(first) ? first : found;
}
