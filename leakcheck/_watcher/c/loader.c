/* Finds the functions that ours stand in front of, and sees libraries go. */
#include "watcher.h"

extern const char __ehdr_start[] __attribute__((visibility("hidden"))), _etext[] __attribute__((visibility("hidden")));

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
    for (size_t index = 0; !PEEK(found) && index < COUNT(versions); index++) {
        void *candidate = dlvsym(RTLD_NEXT, "dlsym", versions[index]);
        if (candidate) POKE(found, candidate);
    }
    return PEEK(found);
}

/* Not a tail call: RTLD_NEXT means "after whoever this returns to". */
OUT_OF_LINE void *real_dlsym(void *handle, const char *name) {
    void *volatile symbol = libc_dlsym()(handle, name);
    return symbol;
}

typedef int dlclose_function(void *handle);

static dlclose_function *next_dlclose(void) {
    static void *found;
    if (!PEEK(found)) POKE(found, real_dlsym(RTLD_NEXT, "dlclose"));
    return PEEK(found);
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
    dl_iterate_phdr(widen, &extent);
    return extent;
}

static int list_path(struct dl_phdr_info *info, size_t size, void *paths) {
    put_bytes(paths, info->dlpi_name, strlen(info->dlpi_name) + 1);
    return 0;
}

void *any_symbol(const char *name) {
    struct text paths = {0};
    dl_iterate_phdr(list_path, &paths);
    void *symbol = NULL;
    for (size_t at = 0; at < paths.size && !symbol; at += strlen(paths.bytes + at) + 1)
        symbol = symbol_in(paths.bytes + at, name);
    discard(&paths);
    return symbol;
}

static int list_extent(struct dl_phdr_info *info, size_t size, void *extents) {
    struct extent extent = extent_of(info);
    put_bytes(extents, &extent, sizeof extent);
    return 0;
}

/* Looks afterwards, since a library's destructors may release what it holds. */
EXPORT int dlclose(void *handle) {
    struct call call = {.name = "dlclose", .target = next_dlclose()};
    struct text loaded = {0};
    if (is_watching() && PEEK(state->by_handle)) dl_iterate_phdr(list_extent, &loaded);
    unload_count++;
    int result = next_dlclose()(handle), error = errno;
    unload_count++;
    struct extent *extents = (struct extent *)loaded.bytes;
    size_t gone = 0;
    for (size_t index = 0; index < loaded.size / sizeof *extents; index++)
        if (!object_at((void *)extents[index].start)) extents[gone++] = extents[index];
    if (gone) lose_libraries(&call, extents, gone);
    discard(&loaded);
    errno = error;
    return result;
}
