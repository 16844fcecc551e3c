/* The requests that are active now, and their buffers. A program makes millions of them a second, so they stay out of
 * the ledger until one is misused, and have a lock of their own that blocks no signal.
 *
 * A signal handler may therefore find that its own thread has this lock. So `free`, and whoever has the main lock,
 * only try it for a while, and nobody asks for the main lock while holding it.
 * Handles and addresses are stored inverted, so that a heap checker does not take them for pointers. */
#include "holdings/holdings.h"

enum { LOCK_SPINS = 100, LOCK_TRIES = 2000, MAX_TREE_DEPTH = 200, MAX_IDLE = 1024, PLACES_COMPARED = 64 };

struct unused {
    struct unused *next;
};

struct operation { /* From a request's start to its completion. */
    struct unused unused;
    struct buffer {
        struct node by_address;
        struct operation *operation; /* This is NULL unless the buffer is in the tree. */
    } buffers[2];
    struct operation *older;
    uint64_t serial, place, flushes;
    uint32_t site;
    bool is_one_sided, may_be_done, is_reported;
};

/* MPI gives one handle to all the operations that are done as soon as they start, so a request can have many.
 * An idle one is kept, to recognise a second free. */
struct request {
    struct unused unused;
    struct node by_handle;
    struct operation *newest;
    struct buffers buffers;
    uint32_t site; /* This is 0 if the handle may be in use out of our sight. */
    bool is_persistent;
};

struct requests_state {
    uint64_t version; /* Odd while the lock is held. */
    struct node *by_handle, *by_address;
    struct unused *unused_operations, *unused_requests;
    char *spare, *spare_end;
    size_t idle;
    uint64_t flushes;
    const struct interface *interface;
};
#define requests STATE_AFTER(held, requests_state)
_Static_assert(sizeof *state + sizeof *ledger + sizeof *held + sizeof *requests <= STATE_BYTES, "every layer's state must fit");

static bool try_once(void) {
    uint64_t version = LOAD(requests->version);
    if (version % 2 || !__atomic_compare_exchange_n(&requests->version, &version, version + 1, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
        return false;
    atomic_thread_fence(memory_order_release);
    return true;
}

static OUT_OF_LINE bool try_request_lock(void) {
    for (int tries = 0; tries < LOCK_TRIES; tries++) {
        if (try_once()) return true;
        if (tries >= LOCK_SPINS) kernel(SYS_sched_yield);
    }
    return false;
}

static void lock_requests(void) {
    if (LIKELY(try_once())) return;
    while (!try_request_lock()) kernel(SYS_nanosleep, &(struct timespec){.tv_nsec = 100000}, 0L);
}

static void unlock_requests(void) {
    if (LOAD(has_buffers) != !!requests->by_address) STORE(has_buffers, !!requests->by_address);
    __atomic_store_n(&requests->version, requests->version + 1, __ATOMIC_RELEASE);
}

/* The memory keeps its type for ever, since a search without the lock may still be reading it. */
static void *take_unused(struct unused **list, size_t nbytes) {
    enum { SPARE_BYTES = 1 << 16 };
    struct unused *first = *list;
    if (first) return *list = first->next, first;
    if ((size_t)(requests->spare_end - requests->spare) < nbytes) {
        char *chunk = map_memory(SPARE_BYTES);
        if (!chunk) return ledger_fail(errno), NULL;
        requests->spare_end = (requests->spare = chunk) + SPARE_BYTES;
    }
    return (requests->spare += nbytes) - nbytes;
}

static void put_unused(struct unused **list, struct unused *item) {
    item->next = *list;
    *list = item;
}

static struct request *request_with(word handle) {
    struct node *node = tree_find(requests->by_handle, ~handle);
    return node ? CONTAINER_OF(node, struct request, by_handle) : NULL;
}

static bool is_idle(const struct request *request) { return !request->newest && !request->is_persistent; }

static void note_if_idle(struct request *request) {
    if (!is_idle(request) || ++requests->idle <= MAX_IDLE) return;
    requests->idle--;
    tree_remove(&requests->by_handle, &request->by_handle);
    put_unused(&requests->unused_requests, &request->unused);
}

static void count_buffer(word address, int change) { STORE(*buffers_near(address), *buffers_near(address) + change); }

static void unwatch(struct operation *operation) {
#pragma GCC unroll 2
    for (size_t index = 0; index < COUNT(operation->buffers); index++) {
        struct buffer *buffer = &operation->buffers[index];
        if (!buffer->operation) continue;
        count_buffer(~buffer->by_address.start, -1);
        tree_remove(&requests->by_address, &buffer->by_address);
        buffer->operation = NULL;
    }
}

/* Every operation older than one that may be done is so too, which keeps a long list from being walked again. */
static void doubt(struct operation *operation) {
    for (; operation && !operation->may_be_done; operation = operation->older) {
        operation->may_be_done = true;
        unwatch(operation);
    }
}

static void begin_operation(struct request *request, uint32_t site, word place) {
    struct operation *operation = take_unused(&requests->unused_operations, sizeof *operation);
    if (!operation) return;
    operation->older = request->newest;
    STORE(held->request_serial, held->request_serial + 1);
    operation->serial = current_serial();
    operation->place = ~place;
    operation->site = site;
    operation->flushes = LOAD(requests->flushes);
    operation->is_one_sided = request->buffers.is_one_sided;
    operation->may_be_done = operation->is_reported = false;
    request->newest = operation;
#pragma GCC unroll 2
    for (size_t index = 0; index < COUNT(operation->buffers); index++) {
        word key = request->buffers.first_bytes[index];
        if (!~key) continue;
        operation->buffers[index].operation = operation;
        count_buffer(~key, 1);
        tree_insert(&requests->by_address, &operation->buffers[index].by_address, key, key + 1);
    }
}

/* Of several with one handle, this takes the one that was stored where the handle is now, or else the newest. That is
 * a guess, since handles get copied, so none of the others' buffers is watched any longer. Operations after `serial`
 * are another thread's, which got the handle once MPI had finished with ours. */
static bool end_operation(struct request *request, word place, uint64_t serial) {
    struct operation **first = &request->newest;
    while (*first && (*first)->serial > serial) first = &(*first)->older;
    if (!*first) return false;
    struct operation **chosen = first;
    for (int depth = 0; *chosen && (*chosen)->place != ~place && depth < PLACES_COMPARED; depth++) chosen = &(*chosen)->older;
    if (!*chosen || (*chosen)->place != ~place) chosen = first;
    struct operation *operation = *chosen;
    *chosen = operation->older;
    unwatch(operation);
    put_unused(&requests->unused_operations, &operation->unused);
    doubt(*first);
    return true;
}

/* As lock_with_site does for the main lock. */
static void lock_requests_for(struct call *call) {
    for (;;) {
        if (call->is_counted) number_stack(call);
        lock_requests();
        if (!call->is_counted || call->generation == LOAD(ledger->generation)) return;
        unlock_requests();
        call->site = 0;
    }
}

bool is_first_request(const struct call *call) {
    if (LIKELY(LOAD(requests->interface))) return false;
    lock();
    STORE(requests->interface, call->interface);
    ledger_count_handle();
    unlock();
    return true;
}

void make_request(struct call *call, word handle, word place, struct buffers buffers, bool is_persistent) {
    lock_requests_for(call);
    struct request *request = request_with(handle);
    if (request) {
        requests->idle -= is_idle(request);
    } else if ((request = take_unused(&requests->unused_requests, sizeof *request))) {
        request->newest = NULL;
        tree_insert(&requests->by_handle, &request->by_handle, ~handle, ~handle + 1);
    }
    if (request) {
        request->buffers = (struct buffers){{~buffers.first_bytes[0], ~buffers.first_bytes[1]}, buffers.is_one_sided};
        request->site = call->site;
        request->is_persistent = is_persistent;
        if (call->is_counted && !is_persistent) begin_operation(request, call->site, place);
        note_if_idle(request);
    }
    unlock_requests();
}

void start_request(struct call *call, word handle, word place) {
    if (!call->is_counted) return;
    lock_requests_for(call);
    struct request *request = request_with(handle);
    if (request && request->is_persistent) {
        end_operation(request, place, UINT64_MAX);
        begin_operation(request, call->site, place);
    }
    unlock_requests();
}

void complete_request(word handle, word place, uint64_t serial, bool only_if_persistent) {
    lock_requests();
    struct request *request = request_with(handle);
    if (request && (request->is_persistent || !only_if_persistent) && end_operation(request, place, serial)) note_if_idle(request);
    unlock_requests();
}

void doubt_one_sided_requests(void) {
    if (LOAD(has_buffers)) __atomic_add_fetch(&requests->flushes, 1, __ATOMIC_RELAXED);
}

void doubt_request(word handle) {
    lock_requests();
    struct request *request = request_with(handle);
    if (request) doubt(request->newest);
    unlock_requests();
}

/* Freeing an active request is legal, and the program may then learn in any way that the buffer is free. */
enum request_state free_request(word handle, word place) {
    lock_requests();
    struct request *request = request_with(handle);
    enum request_state was = !request ? UNKNOWN_REQUEST : request->is_persistent ? PERSISTENT_REQUEST
                           : request->newest ? ACTIVE_REQUEST : request->site ? ENDED_REQUEST : UNKNOWN_REQUEST;
    if (request && !is_idle(request)) {
        end_operation(request, place, UINT64_MAX);
        if (request->is_persistent) request->site = 0; /* Its holding knows more of a second free. */
        request->is_persistent = false;
        note_if_idle(request);
    }
    unlock_requests();
    return was;
}

void record_misused_request(int what, struct call *call, word handle) {
    lock_with_site(call);
    if (try_request_lock()) {
        const struct request *request = request_with(handle);
        ledger_event((struct event){what, call->interface, call->site, request ? request->site : 0});
        unlock_requests();
    }
    unlock();
}

static bool finds_buffer(word start, word end) {
    const struct node *node = LOAD(requests->by_address);
    for (int depth = 0; node && depth < MAX_TREE_DEPTH; depth++) { /* A tree that is changing may have a cycle. */
        word address = ~LOAD(node->start);
        if (address >= start && address < end) return true;
        node = address < start ? LOAD(node->left) : LOAD(node->right);
    }
    return false;
}

bool has_buffer_in(word start, word end) {
    if (!LOAD(has_buffers)) return false;
    uint64_t version = __atomic_load_n(&requests->version, __ATOMIC_ACQUIRE);
    bool found = finds_buffer(start, end);
    atomic_thread_fence(memory_order_acquire);
    if (version % 2 == 0 && LOAD(requests->version) == version) return found;
    if (!try_request_lock()) return false;
    found = finds_buffer(start, end);
    unlock_requests();
    return found;
}

/* One mistake is one finding, so an operation is reported once. */
static void report(struct operation *operation, int what, uint32_t site) {
    if (!operation->is_reported) ledger_event((struct event){what, requests->interface, site, operation->site});
    operation->is_reported = true;
    unwatch(operation);
}

struct buffer_search {
    uint64_t serial;
    struct operation *found;
};

static bool stop_at_earlier(struct node *node, void *context) {
    struct buffer_search *search = context;
    const struct operation *found = search->found = CONTAINER_OF(node, struct buffer, by_address)->operation;
    return found->serial <= search->serial && !(found->is_one_sided && found->flushes != LOAD(requests->flushes));
}

void lose_buffers(int what, word start, word end, uint64_t serial, uint32_t site) {
    if (!try_request_lock()) return;
    struct buffer_search search = {serial};
    while (tree_search(requests->by_address, ~end + 1, start ? ~start + 1 : UINTPTR_MAX, stop_at_earlier, &search))
        report(search.found, what, site);
    unlock_requests();
}

#define FOR_OPERATIONS(operation, node) \
    for (struct operation *operation = CONTAINER_OF(node, struct request, by_handle)->newest; operation; operation = operation->older)

struct finalizing {
    uint32_t site;
    struct text *slots;
};

static bool report_active(struct node *node, void *context) {
    const struct finalizing *job = context;
    FOR_OPERATIONS(operation, node) {
        if (!job->site) return true;
        if (!job->slots) report(operation, EVENT_CLOSED, job->site);
        if (operation->is_reported) continue;
        uint32_t slot = ledger_event((struct event){EVENT_CLOSED, requests->interface, job->site, operation->site});
        if (slot) put_bytes(job->slots, &slot, sizeof slot);
    }
    return false;
}

/* Most programs leave nothing active, and write nothing. So the first pass has no stack, and says whether one is needed. */
void report_active_requests(struct call *call, struct text *slots) {
    for (int pass = 0; pass < 2; pass++) {
        if (pass)
            lock_with_site(call);
        else
            lock();
        bool has_lock = try_request_lock();
        bool found = has_lock && tree_search(requests->by_handle, 0, UINTPTR_MAX, report_active, &(struct finalizing){pass ? call->site : 0, slots});
        if (has_lock) unlock_requests();
        unlock();
        if (!found) return;
    }
}

static bool mark_request(struct node *node, void *used) {
    mark_site(used, CONTAINER_OF(node, struct request, by_handle)->site);
    FOR_OPERATIONS(operation, node) mark_site(used, operation->site);
    return false;
}

static bool mark_request_sites(uint8_t *used) {
    if (!try_request_lock()) return false;
    tree_search(requests->by_handle, 0, UINTPTR_MAX, mark_request, used);
    unlock_requests();
    return true;
}
ADD_ROW(site_users, mark_request_sites)
