/* Finds the functions that ours stand in front of. */
#include "core/watcher.h"

extern const char __ehdr_start[] HIDDEN, _etext[] HIDDEN;

_Atomic uint64_t unload_count;

bool is_ours(const void *address) { return (word)address >= (word)__ehdr_start && (word)address < (word)_etext; }

struct link_map *object_at(const void *address) {
#if __GLIBC_PREREQ(2, 35)
    struct dl_find_object found;
    return _dl_find_object((void *)address, &found) ? NULL : found.dlfo_link_map;
#else
    Dl_info info;
    void *object;
    return dladdr1(address, &info, &object, RTLD_DL_LINKMAP) ? object : NULL;
#endif
}

dlsym_function *libc_dlsym(void) {
    static const char *const versions[] = {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17", "GLIBC_2.27", "GLIBC_2.2"};
    static void *found;
    for (size_t index = 0; !LOAD(found) && index < COUNT(versions); index++) {
        void *candidate = dlvsym(RTLD_NEXT, "dlsym", versions[index]);
        if (candidate) STORE(found, candidate);
    }
    return LOAD(found);
}

/* Not a tail call: RTLD_NEXT means "after whoever this returns to". */
OUT_OF_LINE void *real_dlsym(void *handle, const char *name) {
    void *volatile symbol = libc_dlsym()(handle, name);
    return symbol;
}

dlclose_function *next_dlclose(void) {
    static void *found;
    if (!LOAD(found)) STORE(found, real_dlsym(RTLD_NEXT, "dlclose"));
    return LOAD(found);
}

static void *symbol_in(const char *path, const char *name) {
    void *library = *path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library) return NULL;
    void *symbol = real_dlsym(library, name);
    next_dlclose()(library);
    return is_ours(symbol) ? NULL : symbol;
}

/* In the library that holds `address`, or one that it needs. */
void *symbol_beside(const void *address, const char *name) {
    struct link_map *object = object_at(address);
    return object ? symbol_in(object->l_name, name) : NULL;
}

void *next_symbol(const char *name) {
    void *symbol = real_dlsym(RTLD_NEXT, name);
#if !__GLIBC_PREREQ(2, 36) /* There, RTLD_NEXT gives the oldest version of a symbol. */
    void *newest = symbol ? symbol_beside(symbol, name) : NULL;
    if (newest) return newest;
#endif
    return symbol;
}

/* A child forked while another thread is in dl_iterate_phdr can never load a library, so fork waits for us.
 * Never taken under the watcher's lock. */
static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;
static void begin_listing(void) { pthread_mutex_lock(&listing); }
static void end_listing(void) { pthread_mutex_unlock(&listing); }
__attribute__((constructor)) static void hold_up_forks(void) { pthread_atfork(begin_listing, end_listing, end_listing); }

int each_library(int (*visit)(struct dl_phdr_info *, size_t, void *), void *context) {
    begin_listing();
    int result = dl_iterate_phdr(visit, context);
    end_listing();
    return result;
}

static struct extent extent_of(const struct dl_phdr_info *info) {
    struct extent extent = {UINTPTR_MAX, 0};
    for (const ElfW(Phdr) *segment = info->dlpi_phdr; segment < info->dlpi_phdr + info->dlpi_phnum; segment++) {
        word start = info->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type == PT_LOAD && start < extent.start) extent.start = start;
        if (segment->p_type == PT_LOAD && end > extent.end) extent.end = end;
    }
    return extent;
}

static int widen(struct dl_phdr_info *info, size_t size, void *context) {
    struct extent *point = context, extent = extent_of(info);
    if (point->start < extent.start || point->start >= extent.end) return 0;
    *point = extent;
    return 1;
}

/* Of the library that holds `address`. Empty if there is none. */
struct extent extent_around(word address) {
    struct extent extent = {address, address};
    each_library(widen, &extent);
    return extent;
}

static int list_path(struct dl_phdr_info *info, size_t size, void *paths) {
    put_bytes(paths, info->dlpi_name, strlen(info->dlpi_name) + 1);
    return 0;
}

void *any_symbol(const char *name) {
    struct text paths = {0};
    each_library(list_path, &paths);
    void *symbol = NULL;
    for (size_t at = 0; at < paths.size && !symbol; at += strlen(paths.bytes + at) + 1)
        symbol = symbol_in(paths.bytes + at, name);
    discard(&paths);
    return symbol;
}
