/* Numbers call stacks. A frame is written as a file and an offset, which outlive the library's unloading. */
#include <sys/stat.h>
#include <unwind.h>

#include "ledger/ledger.h"

/* The reader drops ctypes' own frames, and always needs the direct caller. */
enum { SPARE_FRAMES = 8 };

/* A memo needs no lock, since each word has both the top of a hash and its value. The value 0 means none. */
enum { VALUE_BITS = 22, WAYS = 4, BUCKETS = COUNT(ledger->site_memo) / WAYS };

static uint32_t recall(const uint64_t *memo, uint64_t hash) {
    for (size_t way = 0; way < WAYS; way++) {
        uint64_t known = LOAD(memo[hash % BUCKETS * WAYS + way]);
        if (known >> VALUE_BITS == hash >> VALUE_BITS) return known % (1 << VALUE_BITS);
    }
    return 0;
}

static void remember(uint64_t *memo, uint64_t hash, uint64_t value) {
    if (value >> VALUE_BITS || recall(memo, hash) == value) return;
    uint64_t *bucket = &memo[hash % BUCKETS * WAYS];
    for (size_t way = WAYS - 1; way; way--) STORE(bucket[way], LOAD(bucket[way - 1]));
    STORE(bucket[0], align_down(hash, 1 << VALUE_BITS) | value);
}

/* Unwinding takes microseconds, which is longer than a message does. So for frequent calls the unwinder notes how far
 * it is from each return address to the next, and a later call that finds that address in that slot skips ahead. */
enum { LAST_FRAME = 1 }; /* Any other value in the memo is the distance in words, added to this. */

struct walk {
    word *addresses;
    size_t count, limit;
    bool stops_at_python, learns;
    uint64_t salt;
    const word *last_slot, *floor;
};

static word address_in(const word *slot) { return *slot % ((word)1 << 48); } /* Arm may sign it, in the high bits. */

static uint64_t frame_key(const struct walk *walk, const word *slot) { return hash_word(walk->salt + ((word)slot << 16), address_in(slot)); }

static bool retrace(struct walk *walk, const word *slot) {
    for (uint32_t step;; slot += step - LAST_FRAME) {
        walk->addresses[walk->count++] = address_in(slot) - 1;
        if (walk->count == walk->limit) return true;
        if ((step = recall(ledger->frame_memo, frame_key(walk, slot))) <= LAST_FRAME) return step;
    }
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
    if (is_exact) walk->learns = false; /* A signal handler's stack may lie anywhere. */
    if (is_ours((void *)address)) return _URC_NO_REASON;
    /* A return address may already belong to the next line. */
    walk->addresses[walk->count++] = address - !is_exact;
    const word *slot = walk->learns ? slot_of(address, floor, top) : NULL;
    if (slot && walk->last_slot) remember(ledger->frame_memo, frame_key(walk, walk->last_slot), slot - walk->last_slot + LAST_FRAME);
    walk->last_slot = slot;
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

static uint64_t stack_hash(const struct call *call, const struct walk *walk, uint64_t python) {
    uint64_t hash = hash_word(hash_word(hash_word(walk->salt + python, call->generation), (word)call->name), (word)call->target);
    for (size_t index = 0; index < walk->count; index++) hash = hash_word(hash, walk->addresses[index]);
    return hash;
}

static OUT_OF_LINE uint32_t site_of(const struct call *call) {
    word addresses[num_callers + SPARE_FRAMES];
    uint64_t python = python_hash(0);
    /* After an unload, the same addresses may be another library's. */
    struct walk walk = {addresses, 0, COUNT(addresses), python, call->return_slot, hash_word(!python, unload_count << 1)};
    /* A frame of varying size can mislead the retracing, so only a stack that the unwinder has seen is believed. */
    uint32_t site = walk.learns && retrace(&walk, call->return_slot) ? recall(ledger->site_memo, stack_hash(call, &walk, python)) : 0;
    if (site) return site;
    walk.count = 0;
    _Unwind_Backtrace(take_frame, &walk);
    if (walk.last_slot && walk.count < walk.limit) remember(ledger->frame_memo, frame_key(&walk, walk.last_slot), LAST_FRAME);
    uint64_t hash = stack_hash(call, &walk, python);
    if (!(site = recall(ledger->site_memo, hash))) remember(ledger->site_memo, hash, site = write_site(call, &walk));
    return site;
}

void number_stack(struct call *call) {
    if (call->site) return;
    call->generation = LOAD(ledger->generation);
    call->site = site_of(call);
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
