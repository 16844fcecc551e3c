/* Numbers call stacks. A frame is written as a file and an offset, which outlive the library's unloading. */
#include "ledger/ledger.h"

/* The reader drops ctypes' own frames, and always needs the direct caller. */
enum { SPARE_FRAMES = 8 };

/* A memo needs no lock, since each word has both the top of a hash and its value. The value 0 means none. */
enum { VALUE_BITS = 22, WAYS = 4 };

static uint64_t *bucket_of(uint64_t hash) { return &ledger->memo[hash & (COUNT(ledger->memo) - WAYS)]; }

static uint32_t recall(uint64_t hash) {
    const uint64_t *bucket = bucket_of(hash);
#pragma GCC unroll 4
    for (size_t way = 0; way < WAYS; way++) {
        uint64_t known = LOAD(bucket[way]);
        if (LIKELY((known ^ hash) < 1 << VALUE_BITS)) return known % (1 << VALUE_BITS);
    }
    return 0;
}

static void remember(uint64_t hash, uint64_t value) {
    if (value >> VALUE_BITS || recall(hash) == value) return;
    uint64_t *bucket = bucket_of(hash);
    for (size_t way = WAYS - 1; way; way--) STORE(bucket[way], LOAD(bucket[way - 1]));
    STORE(bucket[0], align_down(hash, 1 << VALUE_BITS) | value);
}

/* Half of hash_word, which is enough for addresses. */
static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 32;
}

/* Unwinding takes microseconds, which is longer than a message does. So for frequent calls the unwinder notes how far
 * it is from each return address to the next, under the hash of the stack so far. A later call that finds the same
 * addresses in the same slots skips from one to the next. */
enum { LAST_FRAME = 1 }; /* Any other value in the memo is the distance in words, added to this. */

struct walk {
    word *addresses;
    size_t count, limit;
    bool stops_at_python;
    uint64_t hash;
    const word *slot, *floor; /* `slot` has the latest return address. It is NULL if nothing is to be noted. */
};

static word address_in(const word *slot) {
#ifdef __x86_64__
    return *slot;
#else
    return *slot % ((word)1 << 48); /* Arm may sign it, in the high bits. */
#endif
}

/* Returns the hash of the whole stack, or 0 if the unwinder has not been this way. */
static uint64_t retrace(const word *slot, uint64_t hash) {
    for (uint32_t step;; slot += (size_t)step - LAST_FRAME)
        if ((step = recall(hash = mix(hash, address_in(slot)))) <= LAST_FRAME) return step ? hash : 0;
}

/* x86 has the return address at the top of the called function's frame, and Arm near the bottom. */
static const word *slot_of(word address, const word *floor, const word *top) {
#ifdef __x86_64__
    floor = top - 1;
#endif
    while (floor && floor < top && address_in(floor) != address) floor++;
    return floor < top ? floor : NULL;
}

static _Unwind_Reason_Code take_frame(struct _Unwind_Context *frame, void *context) {
    struct walk *walk = context;
    int is_exact = 0;
    word address = _Unwind_GetIPInfo(frame, &is_exact);
    if (!address || (walk->count && walk->stops_at_python && is_in_python(address))) return _URC_END_OF_STACK;
    const word *floor = walk->floor, *top = walk->floor = (const word *)_Unwind_GetCFA(frame);
    if (is_exact) walk->slot = NULL; /* A signal handler's stack may lie anywhere. */
    if (is_ours((void *)address)) return _URC_NO_REASON;
    const word *last = walk->slot;
    if (last) walk->slot = slot_of(address, floor, top);
    if (!walk->count && walk->slot != last) walk->slot = NULL; /* The retracing would start somewhere else. */
    if (walk->count && walk->slot) remember(walk->hash, walk->slot - last + LAST_FRAME);
    walk->hash = mix(walk->hash, address);
    /* A return address may already belong to the next line. */
    walk->addresses[walk->count++] = address - !is_exact;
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
    uint64_t modified = stat(path, &status) ? 0 : status.st_mtim.tv_sec * 1000000000ull + status.st_mtim.tv_nsec;
    put_json(text, "[%s,%lu,%lu]", path, modified, object ? address - object->l_addr : 0);
}

static uint32_t write_site(const struct call *call, const struct walk *walk) {
    struct text text = {0}, scratch = {0};
    put_json(&text, "%s,[", call->name);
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

static uint64_t site_key(const struct call *call, uint64_t stack, uint64_t python) {
    return mix(mix(mix(stack + python, call->generation), (word)call->name), (word)call->target);
}

static OUT_OF_LINE uint32_t unwind(const struct call *call, uint64_t seed, uint64_t python) {
    word addresses[num_callers + SPARE_FRAMES];
    struct walk walk = {addresses, 0, COUNT(addresses), python, seed, call->return_slot};
    _Unwind_Backtrace(take_frame, &walk);
    if (walk.count && walk.slot) remember(walk.hash, LAST_FRAME);
    uint32_t site = recall(site_key(call, walk.hash, python));
    if (!site) remember(site_key(call, walk.hash, python), site = write_site(call, &walk));
    return site;
}

void number_stack(struct call *call) {
    if (call->site) return;
    call->generation = LOAD(ledger->generation);
    uint64_t python = python_hash();
    /* After an unload, the same addresses may be another library's. */
    uint64_t seed = mix(mix(0, unload_count << 1 | !python), (word)call->return_slot);
    uint64_t stack = call->return_slot ? retrace(call->return_slot, seed) : 0;
    if (!stack || !(call->site = recall(site_key(call, stack, python)))) call->site = unwind(call, seed, python);
}

/* A stack is taken without the lock, so its number may be forgotten before it is used. Then it is taken again. */
void lock_with_site(struct call *call) {
    for (;;) {
        number_stack(call);
        lock();
        if (call->generation == ledger->generation) return;
        unlock();
        call->site = 0;
    }
}
