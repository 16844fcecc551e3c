/* Sees memory go while it is registered. Every free comes through here, so the usual path takes no lock. */
#include "memory/memory.h"

static void first_free(void *block), free_after_check(void *block), free_if_harmless(void *block);
static void (*next_free)(void *);
static void (*usual_free)(void *) = first_free; /* For a block that the free filter lets through, or cannot size. */
static void *(*next_realloc)(void *, size_t);
static size_t (*next_usable_size)(void *);
static int (*next_munmap)(void *, size_t);
static void *(*next_mremap)(void *, size_t, size_t, int, ...);
bool has_size_classes; /* All blocks that start on one page are of one size, as in jemalloc and tcmalloc. */
/* This is set while a call is passed on that we will check afterwards, so that no hook inside it does so first. */
static PER_THREAD volatile bool will_check;

__attribute__((constructor)) static void find_memory_functions(void) {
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
    __atomic_store_n(&usual_free, next_free, __ATOMIC_RELEASE);
    errno = error;
    is_finding = false;
}

/* The free filter must know the heap before anything is held. */
static void know_the_heap(void) {
    find_memory_functions();
    if (is_under_valgrind) STORE(is_glibc_heap, false);
}
ADD_ROW(on_joining, know_the_heap)

static void first_free(void *block) {
    find_memory_functions();
    if (LOAD(usual_free) != first_free) free_after_check(block);
}

/* From now on no block takes the short way through `free`. */
static void check_every_free(void) {
    if (LOAD(usual_free) != first_free && LOAD(usual_free) != free_after_check) STORE(usual_free, free_after_check);
}
ADD_ROW(before_reading_python, check_every_free)

/* Buffers come and go too fast for the bounds and eras of the free filter to follow. */
OUT_OF_LINE void expect_buffers(void) {
    hook_allocator();
    check_every_free();
}

void check_doubtful_frees(void) {
    void (*unchecked)(void *) = LOAD(next_free);
    __atomic_compare_exchange_n(&usual_free, &unchecked, free_if_harmless, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

struct loss {
    int what;
    word start, end;
    uint64_t serial; /* Later holdings are of whatever took the address next. */
    bool is_returned; /* It goes back to the library that allocated it, which may well unmap it. */
};

static bool is_lost(const struct holding *holding, const struct loss *loss) {
    if (LOAD(holding->released_by) || LOAD(holding->serial) > loss->serial) return false;
    bool is_lock = LOAD(holding->ends_with_mapping), is_block = LOAD(holding->grant.is_block);
    if (loss->what == EVENT_UNMAPPED) return is_lock || !LOAD(holding->lost_memory);
    if (loss->is_returned && (is_lock || is_block)) return false;
    word start = LOAD(holding->by_range.start), end = LOAD(holding->by_range.end);
    if (is_block) return start == loss->start;
    /* A range that was rounded to pages also covers its block's neighbours, which are free to go. */
    bool is_inside = start >= loss->start && end <= loss->end;
    bool is_rounded = start >= page_floor(loss->start) && end <= page_ceiling(loss->end) && end - start > 2 * page_bytes;
    return (is_inside || is_rounded) && !LOAD(holding->lost_memory);
}

static bool stop_if_lost(struct node *node, void *loss) { return is_lost(CONTAINER_OF(node, struct holding, by_range), loss); }

static bool loses_any(struct loss *loss) {
    uint64_t version = __atomic_load_n(&state->version, __ATOMIC_ACQUIRE);
    if (version % 2 == 0) {
        bool found = tree_search(LOAD(held->by_range), loss->start, loss->end, stop_if_lost, loss);
        atomic_thread_fence(memory_order_acquire);
        if (LOAD(state->version) == version) return found;
    }
    lock();
    bool found = tree_search(held->by_range, loss->start, loss->end, stop_if_lost, loss);
    unlock();
    return found;
}

static void lose(struct holding *holding, const struct loss *loss, uint32_t site, bool is_nested) {
    if (holding->grant.is_block && is_nested) return; /* A library may free what is left of its own as it closes. */
    if (holding->ends_with_mapping && loss->what == EVENT_UNMAPPED) {
        if (!holding->loss) record_event(EVENT_RELEASED_BY_UNMAPPING, holding, site);
        return cut_lock(holding, loss->start, loss->end, site);
    }
    bool is_mismatched = holding->grant.is_block && loss->what == EVENT_FREED;
    record_loss(is_mismatched ? EVENT_MISMATCHED : loss->what, holding, site);
    STORE(holding->lost_memory, true);
    if (is_mismatched && holding->interface->allocates) end_holding(holding, site);
}

static OUT_OF_LINE void lose_all(const char *name, void *target, const struct loss *loss) {
    /* Python frees its objects in no useful order at exit. What is still registered after that is a leak. */
    if (python_is_exiting()) return;
    int error = errno;
    bool is_nested = is_inside_a_call();
    struct call call = {.name = name, .target = target};
    lock_with_site(&call);
    FOR_EACH(holding, holdings_over(loss->start, loss->end))
        if (is_lost(holding, loss)) lose(holding, loss, call.site, is_nested);
    /* What goes inside a watched call may be the buffer of a request that the call has just completed. */
    if (!is_nested || loss->is_returned) lose_buffers(loss->what, loss->start, loss->end, loss->serial, call.site);
    unlock();
    errno = error;
}

static OUT_OF_LINE void check(const char *name, void *target, struct loss loss) {
    if (loss.start < loss.end && (has_buffer_in(loss.start, loss.end) || loses_any(&loss))) lose_all(name, target, &loss);
}

static inline bool nothing_is_held(void) { return !held_end() && !LOAD(has_buffers); }

/* glibc keeps a block's size, and three flags, in the word before it. Its free is about to read that too. */
static inline size_t glibc_size_word(void *block) { return ((size_t *)block)[-1]; }

static inline size_t size_of(void *block) {
    enum { FLAGS = 7, IS_MAPPED = 2 };
    if (!LOAD(is_glibc_heap)) return LOAD(next_usable_size) ? LOAD(next_usable_size)(block) : 0;
    size_t header = glibc_size_word(block);
    return (header & ~(size_t)FLAGS) - ((header & IS_MAPPED) ? 16 : 8);
}

/* A block of more than a page may be smaller than the range that it was rounded to. */
static inline bool may_cover_a_holding(word block, size_t size) {
    if (size <= SMALL_BLOCK && !LOAD(*starts_near(block))) return false;
    if (size < LOAD(free_filter.smallest) && size <= page_bytes) return false;
    return block >= held_start() || size > held_start() - block;
}

static inline bool may_cover(word block, size_t size) { return may_cover_a_buffer(block, size) || may_cover_a_holding(block, size); }

static inline bool may_hold(void *block) { return may_matter(block) && may_cover((word)block, size_of(block)); }

/* The size may be nonsense, if the block is not malloc's. */
static struct loss loss_of(const void *block, size_t size, uint64_t serial) {
    word start = (word)block, end = start + size;
    return (struct loss){EVENT_FREED, start, end > start ? end : start + 1, serial};
}

/* Asking a block's size costs about as much as freeing it, so the answer for a small one stands for its whole page.
 * A large block may start there later, but only a later holding can lie in that, and it begins a new era. */
OUT_OF_LINE void check_block(const char *name, void *target, void *block) {
    if (block && LOAD(has_buffers) && may_cover_a_buffer((word)block, size_of(block)))
        return check(name, target, loss_of(block, size_of(block), UINT64_MAX));
    if (!is_below_a_holding(block) && !LOAD(has_size_classes)) return;
    word era = __atomic_load_n(&free_filter.era, __ATOMIC_ACQUIRE), start = (word)block;
    size_t size = block ? size_of(block) : 0;
    if (LOAD(has_size_classes) && size <= SMALL_BLOCK / 2 && !LOAD(*starts_near(start)))
        STORE(*harmless_entry(start), start / SMALL_BLOCK + era);
    else if (is_below_a_holding(block) && may_cover_a_holding(start, size))
        check(name, target, loss_of(block, size, UINT64_MAX));
}

static OUT_OF_LINE void free_after_check(void *block) {
    wait_for_python_readers();
    if (LOAD(has_buffers) || (held_end() && !(LOAD(has_size_classes) && is_harmless(block)))) check_block("free", next_free, block);
    LOAD(next_free)(block);
}

static void free_if_harmless(void *block) {
    if (LIKELY(is_harmless(block))) return LOAD(next_free)(block);
    free_after_check(block);
}

void check_hooked_free(const char *name, void *target, const void *block, size_t nbytes) {
    if (may_cover((word)block, nbytes) && !will_check) check(name, target, loss_of(block, nbytes, UINT64_MAX));
}

void check_returned_block(const struct call *call, word address, word nbytes) {
    if (address) check(call->name, call->target, (struct loss){EVENT_FREED, address, address + nbytes, UINT64_MAX, true});
}

/* Valgrind replaces every exported `free` and `realloc` with its own, unless the symbol has no size. The assembler
 * would take a plain 0 for no size given. */
#define EXPORT_WITHOUT_SIZE(symbol) \
    __asm__(".globl " #symbol "\n.type " #symbol ", %function\n.set " #symbol ", watched_" #symbol \
            "\n.size " #symbol ", watched_" #symbol " - " #symbol)
EXPORT_WITHOUT_SIZE(free);
EXPORT_WITHOUT_SIZE(realloc);

/* Each test goes the same way for nearly every block, so the processor predicts it. */
__attribute__((used)) static void watched_free(void *block) {
    if (LIKELY((word)block & LOAD(free_filter.glibc_mask)) &&
        !LIKELY(glibc_size_word(block) < LOAD(free_filter.safe_below)) &&
        !LIKELY(glibc_size_word(block) <= SMALL_BLOCK && !LOAD(*starts_near((word)block))))
        return free_after_check(block);
    LOAD(usual_free)(block);
}

static OUT_OF_LINE void *realloc_with_check(void *block, size_t nbytes) {
    struct loss loss = loss_of(block, size_of(block), current_serial());
    will_check = true;
    void *moved = next_realloc(block, nbytes);
    will_check = false;
    if ((word)moved != loss.start && (moved || !nbytes)) check("realloc", next_realloc, loss);
    return moved;
}

__attribute__((used)) static void *watched_realloc(void *block, size_t nbytes) {
    if (!LOAD(next_realloc)) find_memory_functions();
    if (may_hold(block)) return realloc_with_check(block, nbytes);
    return next_realloc(block, nbytes);
}

/* UCX and Open MPI overwrite libc's munmap with code that calls syscall(), so one unmapping may come here twice. */
int watch_unmap(const char *name, void *target, int (*unmap)(void *, size_t), void *address, size_t nbytes) {
    wait_for_python_readers();
    if (nothing_is_held() || (will_check && target != next_munmap)) return unmap(address, nbytes);
    struct loss loss = {EVENT_UNMAPPED, (word)address, page_ceiling((word)address + nbytes), current_serial()};
    bool outer_will_check = will_check;
    will_check = true;
    int result = unmap(address, nbytes);
    will_check = outer_will_check;
    if (!result) check(name, target, loss);
    return result;
}

EXPORT int munmap(void *address, size_t nbytes) {
    if (!LOAD(next_munmap)) find_memory_functions();
    return watch_unmap("munmap", next_munmap, next_munmap, address, nbytes);
}

static bool stop_at_lock(struct node *node, void *unused) {
    return CONTAINER_OF(node, struct holding, by_range)->ends_with_mapping;
}

static struct holding *lifted_locks(word start, word end) {
    struct holding *lifted = NULL;
    int error = errno;
    lock();
    bool has_locks = start < end && tree_search(held->by_range, start, end, stop_at_lock, NULL);
    unlock();
    if (has_locks) {
        struct call call = {.name = "mremap", .target = next_mremap};
        lock_with_site(&call);
        lifted = lift_locks(start, end, call.site);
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
    uint64_t serial = current_serial();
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

OUT_OF_LINE bool is_memory_symbol(const char *name) {
    static const char *const names[] = {"free", "realloc", "munmap", "mremap", "syscall", "close"};
    for (size_t index = 0; index < COUNT(names); index++)
        if (is_same(name, names[index])) return true;
    return false;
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
