/* io_uring's fixed buffers, through liburing or the system call. A program may mix the two, so a ring goes by its
 * descriptor. Its table of buffers has a handle, and each slot has one of the handles that follow. */
#include "interfaces/interfaces.h"

#ifndef SYS_io_uring_register
#define SYS_io_uring_register 427
#endif

enum { URING_HANDLES = 1 << 15, MAX_SLOTS = URING_HANDLES - 1, MANY_SLOTS = 256 };

/* Asks the kernel how many requests it has taken from a ring. It cannot say before Linux 5.16, or for a ring with
 * no descriptor. Newer kernels say nothing of a ring while anyone has its lock, so that is asked a few times. */
static word requests_taken(word handle) {
    static word table, version, answer; /* The kernel lists every slot, so it is asked once in each hold of the lock. */
    static pid_t asker;                 /* A forked child counts its versions afresh. */
    if (table == handle / URING_HANDLES && version == state->version && asker == held->holder) return answer;
    asker = held->holder;
    table = handle / URING_HANDLES;
    version = state->version;
    char path[64];
    write_number(stpcpy(path, "/proc/thread-self/fdinfo/"), table - 1);
    for (int tries = 0; tries < 20; tries++) {
        if (tries) kernel(SYS_nanosleep, &(struct timespec){.tv_nsec = 500000}, 0L);
        struct text text = {0};
        put_file(&text, path);
        const char *line = text.failed ? NULL : strstr(text.bytes, "\nSqHead:");
        answer = line ? strtoull(line + strlen("\nSqHead:"), NULL, 10) : UNKNOWN_WORK;
        bool is_busy = !line && !text.failed && *text.bytes && !strstr(text.bytes, "\nUserBufs:");
        discard(&text);
        if (!is_busy) break;
    }
    return answer;
}

/* Asking at each of a large table's buffers would take quadratic time, so they all get the count at the first loss.
 * If that is out of date, the ring worked on after the first loss, and the program is wrong in any case. */
static word ring_work(word handle, bool is_loss) {
    struct node *node = tree_find(held->by_handle, align_down(handle, URING_HANDLES));
    struct holding *table = node ? CONTAINER_OF(node, struct holding, by_handle) : NULL;
    if (!is_loss || !table || table->interface->work_done != ring_work || table->grant.nbytes <= MANY_SLOTS)
        return requests_taken(handle);
    if (!table->lost_memory) table->work_at_loss = requests_taken(handle);
    table->lost_memory = true;
    return table->work_at_loss;
}

INTERFACE(uring) = {"io_uring", "registration", .work_done = ring_work, .closing_releases = true};

/* liburing 2's `struct io_uring`. */
struct liburing {
    char queues[192];
    unsigned flags;
    int descriptor;
    unsigned features;
    int registered_index;
    bool is_registered : 1;
};

/* Every close() looks here, with no lock. An entry stands for several descriptors, so it is never cleared. */
static bool may_have_table[1024];

static word table_by_descriptor(unsigned descriptor) { return ((word)descriptor + 1) * URING_HANDLES; }
static bool *table_hint(word table) { return &may_have_table[table / URING_HANDLES % COUNT(may_have_table)]; }

/* A ring that has given up its descriptor lives on in one of its thread's sixteen places for rings. */
static word table_by_index(unsigned index) { return (((word)1 << 33) + kernel(SYS_gettid) * 16 + index % 16) * URING_HANDLES; }

static word table_of(word ring) {
    const struct liburing *known = (const struct liburing *)ring;
    return known->descriptor >= 0 ? table_by_descriptor(known->descriptor) : table_by_index(known->registered_index);
}

/* Returns a count, or a negated errno, as liburing does. */
static int outcome(const struct call *call, word result) { return call->system_call && (int)result < 0 ? -call->error : (int)result; }

/* Some builds of liburing make their system calls through libc. */
static bool is_passed_over(const struct call *call) { return is_repeat(call) || is_self_recorded(call); }

static void hold_slots(struct call *call, word table, unsigned first, word buffers, unsigned count) {
    STORE(*table_hint(table), true);
    for (unsigned index = 0; index < count; index++) {
        const struct iovec *buffer = (const struct iovec *)buffers + index;
        if (buffer->iov_base) acquire(call, (struct grant){table + 1 + first + index}, buffer, 1);
    }
}

/* Call it under the lock. */
static void end_slots(word first_handle, word end_handle, uint32_t site) {
    FOR_EACH(holding, holdings_with(first_handle, end_handle))
        if (holding->interface == &uring && !holding->released_by) end_holding(holding, site);
}

static word register_table(struct call *call, word table, word buffers, unsigned count) {
    word result = forward(call);
    if (outcome(call, result) < 0 || is_passed_over(call)) return result;
    lock_for(call);
    end_slots(table, table + URING_HANDLES, 0); /* They are of an earlier ring, which was closed out of our sight. */
    struct holding model = holding_for(call, (struct grant){.handle = table, .nbytes = count, .is_placeholder = true});
    hold(&model);
    unlock();
    hold_slots(call, table, 0, buffers, buffers ? count : 0);
    return result;
}

/* Releases begin before the call, whose completions tell other threads that the buffers may go. */
static word update_table(struct call *call, word table, unsigned first, word buffers, unsigned asked) {
    if ((word)first + asked > MAX_SLOTS || is_passed_over(call)) return forward(call);
    word start = table + 1 + first, end = start + asked;
    begin_releases(call, start, end);
    word result = forward(call);
    unsigned updated = outcome(call, result) > 0 ? outcome(call, result) : 0;
    finish_releases(call, start, start + updated, true);
    if (updated < asked) finish_releases(call, start, end, false);
    hold_slots(call, table, first, buffers, updated);
    return result;
}

static word unregister_table(struct call *call, word table) {
    if (is_passed_over(call)) return forward(call);
    begin_releases(call, table, table + URING_HANDLES);
    word result = forward(call);
    finish_releases(call, table, table + URING_HANDLES, outcome(call, result) == 0);
    if (outcome(call, result) == -ENXIO) {
        lock_for(call);
        unknown_release(call, table);
        unlock();
    }
    return result;
}

/* Returns the number of slots in a table, or 0 if we did not see it made. Call it under the lock. */
static word slots_in(word table) {
    FOR_EACH(holding, holdings_with(table, table + 1))
        if (holding->interface == &uring) return holding->grant.nbytes;
    return 0;
}

struct clone_request {
    uint32_t descriptor, flags, from, to, count;
};

/* A clone pins the pages for itself, and replaces what was in its slots. A count of 0 means all of them. */
static word clone_table(struct call *call, word table, word source, struct clone_request asked) {
    word result = forward(call);
    if (outcome(call, result) < 0 || is_passed_over(call)) return result;
    STORE(*table_hint(table), true);
    lock_for(call);
    word count = asked.count ? asked.count : slots_in(source), old_slots = slots_in(table);
    word from = source + 1 + asked.from, to = table + 1 + asked.to;
    struct holding model = holding_for(call, (struct grant){0}), *clones = NULL, *clone;
    FOR_EACH(original, holdings_with(from, from + count)) {
        if (original->interface != &uring) continue;
        model.grant = original->grant;
        model.grant.handle += to - from;
        if (original->lost_memory) model.grant.address = 0;
        model.next = clones;
        if ((clone = copy_holding(&model))) clones = clone;
    }
    end_slots(to, count ? to + count : table + URING_HANDLES, call->site);
    end_slots(table, table + 1, call->site);
    FOR_EACH(each, clones) enroll(each);
    word slots = old_slots > asked.to + count ? old_slots : asked.to + count;
    model.grant = (struct grant){.handle = table, .nbytes = slots, .is_placeholder = true};
    hold(&model);
    unlock();
    return result;
}

/* liburing */

static word on_uring_register(struct call *call) {
    return register_table(call, table_of(call->arguments[0]), call->arguments[1], call->arguments[2]);
}

static word on_uring_register_tags(struct call *call) {
    return register_table(call, table_of(call->arguments[0]), call->arguments[1], call->arguments[3]);
}

static word on_uring_register_sparse(struct call *call) {
    return register_table(call, table_of(call->arguments[0]), 0, call->arguments[1]);
}

static word on_uring_update(struct call *call) {
    return update_table(call, table_of(call->arguments[0]), call->arguments[1], call->arguments[2], call->arguments[4]);
}

static word on_uring_unregister(struct call *call) { return unregister_table(call, table_of(call->arguments[0])); }

static word on_uring_clone(struct call *call) {
    return clone_table(call, table_of(call->arguments[0]), table_of(call->arguments[1]), (struct clone_request){0});
}

static word on_uring_clone_part(struct call *call) {
    const word *given = call->arguments;
    struct clone_request asked = {.to = given[2], .from = given[3], .count = given[4]};
    return clone_table(call, table_of(given[0]), table_of(given[1]), asked);
}

/* The table is renamed first, since another thread may get the descriptor the moment that it is closed. */
static word on_uring_close_descriptor(struct call *call) {
    const struct liburing *ring = (const struct liburing *)call->arguments[0];
    enum { CAN_REGISTER_BY_INDEX = 1 << 13 };
    if (ring->descriptor >= 0 && ring->is_registered && ring->features & CAN_REGISTER_BY_INDEX) {
        word table = table_by_descriptor(ring->descriptor), renamed = table_by_index(ring->registered_index);
        lock();
        FOR_EACH(holding, holdings_with(table, table + URING_HANDLES))
            if (holding->interface == &uring) rename_holding(holding, holding->grant.handle - table + renamed);
        unlock();
    }
    return forward(call);
}

static word on_uring_exit(struct call *call) {
    word table = table_of(call->arguments[0]);
    close_handles(call, &uring, ANY_CONTEXT, table, table + URING_HANDLES);
    return forward(call);
}

/* The system call */

/* The kernel answers a bad pointer with EFAULT, and so must we. rt_sigprocmask reads eight bytes before it refuses
 * an unknown operation, which makes it a test that changes nothing. */
static bool read_request(void *request, word address, size_t nbytes) {
    for (word at = address; at < address + nbytes; at += 8)
        if (!address || (kernel(SYS_rt_sigprocmask, -1L, at, 0L, 8L) && errno == EFAULT)) return false;
    if (address + nbytes < address) return false;
    memcpy(request, (const void *)address, nbytes);
    return true;
}

/* An operation that names its ring by a registered index has a high bit set, and so matches none of these. */
static word on_uring_system_call(struct call *call) {
    enum { REGISTER = 0, UNREGISTER = 1, REGISTER_TAGS = 15, UPDATE = 16, CLONE = 30, SOURCE_IS_INDEX = 1 };
    union {
        struct { uint32_t count, flags; word reserved, buffers, tags; } table;
        struct { uint32_t first, reserved; word buffers, tags; uint32_t count; } update;
        struct clone_request clone;
    } asked;
    unsigned operation = call->arguments[1];
    word table = table_by_descriptor(call->arguments[0]), argument = call->arguments[2];
    if (operation == REGISTER) return register_table(call, table, argument, call->arguments[3]);
    if (operation == UNREGISTER) return unregister_table(call, table);
    bool has_request = operation == REGISTER_TAGS || operation == UPDATE || operation == CLONE;
    if (!has_request || is_passed_over(call) || !read_request(&asked, argument, sizeof asked)) return forward(call);
    if (operation == REGISTER_TAGS) return register_table(call, table, asked.table.buffers, asked.table.count);
    if (operation == UPDATE) return update_table(call, table, asked.update.first, asked.update.buffers, asked.update.count);
    word source = (asked.clone.flags & SOURCE_IS_INDEX ? table_by_index : table_by_descriptor)(asked.clone.descriptor);
    return clone_table(call, table, source, asked.clone);
}

/* A child of vfork shares our memory, but closes descriptors of its own. */
OUT_OF_LINE void before_close(const char *name, void *target, int descriptor) {
    word table = table_by_descriptor(descriptor);
    if (descriptor < 0 || !LOAD(*table_hint(table)) || LOAD(held->holder) != own_pid()) return;
    int error = errno;
    close_handles(&(struct call){name, &uring, target}, &uring, ANY_CONTEXT, table, table + URING_HANDLES);
    errno = error;
}

static void *next_close;

__attribute__((constructor)) static void find_close(void) { STORE(next_close, next_symbol("close")); }

/* An allocator may close a file while it starts, when the loader cannot be asked for the real function. */
EXPORT int close(int descriptor) {
    int (*target)(int) = LOAD(next_close);
    before_close("close", target ? (void *)target : next_syscall(), descriptor);
    return target ? target(descriptor) : kernel(SYS_close, (long)descriptor);
}

WATCH(io_uring_register_buffers, uring, on_uring_register)
WATCH(io_uring_register_buffers_tags, uring, on_uring_register_tags)
WATCH(io_uring_register_buffers_sparse, uring, on_uring_register_sparse)
WATCH(io_uring_register_buffers_update_tag, uring, on_uring_update)
WATCH(io_uring_unregister_buffers, uring, on_uring_unregister)
WATCH(io_uring_clone_buffers, uring, on_uring_clone)
WATCH(__io_uring_clone_buffers, uring, on_uring_clone)
WATCH(io_uring_clone_buffers_offset, uring, on_uring_clone_part)
WATCH(__io_uring_clone_buffers_offset, uring, on_uring_clone_part)
WATCH(io_uring_close_ring_fd, uring, on_uring_close_descriptor)
WATCH(io_uring_queue_exit, uring, on_uring_exit)
WATCH(io_uring_register, uring, on_uring_system_call)
WATCH_SYSTEM_CALL(io_uring_register, uring, on_uring_system_call)
