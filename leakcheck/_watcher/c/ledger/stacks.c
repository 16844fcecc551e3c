/* Numbers call stacks. A frame is written as a file and an offset, which outlive the library's unloading. */
#include <sys/stat.h>
#include <unwind.h>

#include "ledger/ledger.h"

/* The reader drops ctypes' own frames, and always needs the direct caller. */
enum { SPARE_FRAMES = 8, SITE_BITS = 22 };

struct walk {
    word *addresses;
    size_t count, limit;
    bool stops_at_python;
};

static _Unwind_Reason_Code take_frame(struct _Unwind_Context *frame, void *context) {
    struct walk *walk = context;
    int is_exact = 0;
    word address = _Unwind_GetIPInfo(frame, &is_exact);
    if (!address || (walk->count && walk->stops_at_python && is_in_python(address))) return _URC_END_OF_STACK;
    /* A return address may already belong to the next line. */
    if (!is_ours((void *)address)) walk->addresses[walk->count++] = address - !is_exact;
    return walk->count < walk->limit ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* Finds a path that holds wherever the program's working directory is now. */
static const char *path_of(struct link_map *object, struct text *scratch) {
    static const char room[2 * PATH_MAX];
    if (*object->l_name == '/') return object->l_name;
    scratch->size = 0;
    put_bytes(scratch, room, sizeof room);
    if (scratch->failed) return "";
    const char *name = strrchr(object->l_name, '/');
    if (!*object->l_name) return readlink("/proc/self/exe", scratch->bytes, PATH_MAX) > 0 ? scratch->bytes : "";
    if (!name || dlinfo(object, RTLD_DI_ORIGIN, scratch->bytes)) return object->l_name;
    return strcat(scratch->bytes, name);
}

static void put_frame(struct text *text, word address, struct text *scratch) {
    struct link_map *object = object_at((void *)address);
    const char *path = object ? path_of(object, scratch) : "";
    struct stat status;
    put(text, "[");
    put_string(text, path);
    put(text, ",");
    put_number(text, stat(path, &status) ? 0 : status.st_mtim.tv_sec * 1000000000ull + status.st_mtim.tv_nsec);
    put(text, ",");
    put_number(text, object ? address - object->l_addr : 0);
    put(text, "]");
}

static uint32_t write_site(const struct call *call, const struct walk *walk) {
    struct text text = {0}, scratch = {0};
    put_string(&text, call->name);
    put(&text, ",[");
    put_frame(&text, (word)call->target, &scratch);
    for (size_t index = 0; index < walk->count; index++) {
        put(&text, ",");
        put_frame(&text, walk->addresses[index], &scratch);
    }
    put(&text, "],[");
    put_python_frames(&text);
    put(&text, "]");
    lock();
    uint32_t site = number_site(&text);
    unlock();
    discard(&scratch);
    discard(&text);
    return site;
}

static OUT_OF_LINE uint32_t site_of(const struct call *call) {
    word addresses[num_callers + SPARE_FRAMES];
    struct walk walk = {addresses, 0, COUNT(addresses), python_is_running()};
    _Unwind_Backtrace(take_frame, &walk);
    /* After an unload, the same addresses may be another library's. */
    uint64_t hash = hash_word(hash_word(hash_word(hash_word(0, call->generation), unload_count), (word)call->name), (word)call->target);
    hash = python_hash(hash_bytes(hash, addresses, walk.count * sizeof *addresses));
    uint64_t *memo = &ledger->site_memo[hash % COUNT(ledger->site_memo)], known = LOAD(*memo);
    if (known && (known >> SITE_BITS) == (hash >> SITE_BITS)) return known % (1 << SITE_BITS);
    uint32_t site = write_site(call, &walk);
    if (site < (1 << SITE_BITS)) STORE(*memo, align_down(hash, 1 << SITE_BITS) | site);
    return site;
}

/* A stack is taken without the lock, so its number may be forgotten before it is used. Then it is taken again. */
void lock_with_site(struct call *call) {
    for (;;) {
        if (!call->site) {
            call->generation = LOAD(ledger->generation);
            call->site = site_of(call);
        }
        lock();
        if (call->generation == ledger->generation) return;
        unlock();
        call->site = 0;
    }
}
