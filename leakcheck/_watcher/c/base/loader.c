/* Finds the functions that ours stand in front of. */
#include "base/base.h"

extern const char __ehdr_start[] HIDDEN, _etext[] HIDDEN;

_Atomic uint64_t unload_count;

bool is_ours(const void *address) { return (word)address >= (word)__ehdr_start && (word)address < (word)_etext; }

/* From glibc 2.35, this needs no lock. The headers may be older than the glibc that runs, as conda's are. */
struct found_object {
    word flags, start, end;
    struct link_map *object;
    const void *unwind_index;
    word reserved[16];
};
int find_object(const void *address, struct found_object *found) __asm__("_dl_find_object") IF_LOADED;

struct link_map *object_at(const void *address) {
    struct found_object found;
    if (find_object) return find_object(address, &found) ? NULL : found.object;
    Dl_info info;
    void *object;
    return dladdr1(address, &info, &object, RTLD_DL_LINKMAP) ? object : NULL;
}

/* The unwinder asks here for the entry of .eh_frame that describes an address. One that was built for an old glibc
 * would list the libraries, under a lock that neither a signal handler nor a forked child can count on getting. So
 * this searches the library's index itself, and leaves only unusual encodings to the unwinder. */
struct unwind_bases {
    const void *text, *data, *function;
};
const void *__real__Unwind_Find_FDE(const char *address, struct unwind_bases *bases);
const void *__wrap__Unwind_Find_FDE(const char *address, struct unwind_bases *bases) {
    static const char usual_encodings[] = {1, 0x1B, 0x03, 0x3B}; /* A version, and then all in four bytes. */
    struct found_object found;
    if (!find_object) return __real__Unwind_Find_FDE(address, bases);
    if (find_object(address, &found) || !found.unwind_index) return NULL;
    const char *base = found.unwind_index;
    const struct {
        uint32_t encodings, section, count;
        struct { int32_t function, entry; } rows[];
    } *index = found.unwind_index;
    if (memcmp(base, usual_encodings, sizeof usual_encodings)) return __real__Unwind_Find_FDE(address, bases);
    size_t low = 0, high = index->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (base + index->rows[middle].function <= address) low = middle + 1; else high = middle;
    }
    if (!low) return NULL;
    const char *function = base + index->rows[low - 1].function;
    const struct { int32_t length, common, start, nbytes; } *entry = (const void *)(base + index->rows[low - 1].entry);
    if ((const char *)&entry->start + entry->start != function || !entry->nbytes || entry->nbytes == -1)
        return __real__Unwind_Find_FDE(address, bases);
    *bases = (struct unwind_bases){.function = function};
    return address < function + entry->nbytes ? entry : NULL;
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
    bool is_oldest_version = strverscmp(gnu_get_libc_version(), "2.36") < 0; /* That is what RTLD_NEXT gave then. */
    void *newest = symbol && is_oldest_version ? symbol_beside(symbol, name) : NULL;
    return newest ? newest : symbol;
}

/* A child forked while another thread is in dl_iterate_phdr can never load a library, so fork waits for us.
 * Other libraries' fork handlers run while fork has this lock. They may make a watched call themselves, or wait for
 * a thread that is making one, so a thread may take it again, and nobody waits for it for long.
 * It is never taken under the watcher's lock. */
static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;
static PER_THREAD volatile int listing_depth;
static PER_THREAD volatile bool has_listing;

static void begin_listing(void) {
    if (listing_depth++) return;
    if ((has_listing = !pthread_mutex_trylock(&listing))) return;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    has_listing = !pthread_mutex_timedlock(&listing, &deadline);
}

static void end_listing(void) {
    if (listing_depth == 1 && has_listing) pthread_mutex_unlock(&listing);
    listing_depth--;
}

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
