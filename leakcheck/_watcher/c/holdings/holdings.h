/* What the program holds now. */
#pragma once

#include "ledger/ledger.h"

struct past_release { /* A recent release. */
    struct node by_handle;
    uint32_t made_site, site;
    word nbytes;
};
struct holdings_state {
    struct node *by_handle, *by_range, *past_by_handle, *credits, *code;
    struct holding *unused;
    uint64_t serial, request_serial;
    pid_t holder; /* This process, once it has held something. */
    bool inherited_holdings;
    size_t lifts; /* Calls of mremap in flight that have lifted locks. */
    size_t next_past_release;
    struct past_release past_releases[2048];
};
#define held STATE_AFTER(ledger, holdings_state)

/* holdings.c: what is registered now. A grant is what a call returned, and a holding is our record of it. */
enum { ANY_CONTEXT = 0 };
struct grant {
    word handle, contexts[2];
    word address, nbytes; /* The address is 0 for memory that is not the process's. */
    bool is_placeholder;  /* It has a handle, but no memory that could leak. */
    bool is_block;        /* The library allocated the memory. */
    word parent;          /* The handle of what it is attached to, and ends with. */
};
struct holding {
    struct node by_handle, by_range;
    struct holding *next;
    struct grant grant;
    const struct interface *interface;
    uint32_t site, slot; /* The slot is 0 if it is not in the table. */
    uint32_t loss;       /* The slot of the event in which it first lost its memory or its context. */
    word work_at_loss;
    uint64_t serial;     /* Orders the calls that made holdings. */
    void *maker, *provider;
    const struct call *released_by; /* A release that is in flight. */
    bool ends_with_mapping; /* The interface's trait. A search without the lock must follow no pointer of ours. */
    bool lost_memory, lost_library;
};
/* Over a list of holdings, any of which the body may end. */
#define FOR_EACH(name, list) \
    for (struct holding *name = (list), *rest; name && (rest = name->next, true); name = rest)
/* Serials put holdings, requests and losses in order. Each of the two locks guards a counter, and a serial is their sum. */
static inline uint64_t current_serial(void) { return LOAD(held->serial) + LOAD(held->request_serial); }
/* These take the lock. */
void lock_for(struct call *call); /* Like lock_with_site, but it takes no stack for an uncounted call. */
bool is_held(const struct interface *interface, word handle);
void begin_releases(struct call *call, word first_handle, word end_handle);
bool finish_releases(struct call *call, word first_handle, word end_handle, bool succeeded);
void close_handles(struct call *call, const struct interface *interface, word context, word first_handle, word end_handle);
void close_context(struct call *call, const struct interface *interface, word context);
/* Call these under the lock. */
uint64_t next_serial(void);
void note_acquisition(void);
struct holding *copy_holding(const struct holding *model);
void enroll(struct holding *holding);
void hold(const struct holding *model); /* Enrolls a copy. */
struct holding holding_for(const struct call *call, struct grant grant);
void move_holding(struct holding *holding, word address, word nbytes);
void rename_holding(struct holding *holding, word handle);
void end_holding(struct holding *holding, uint32_t site);
struct holding *holdings_with(word first_handle, word end_handle);
struct holding *holdings_over(word start, word end);
struct holding *newest_with(const struct interface *interface, word handle);
uint32_t unknown_release(const struct call *call, word handle);
uint32_t record_event(int what, const struct holding *holding, uint32_t site);
void record_loss(int what, struct holding *holding, uint32_t site);

/* handles.c. These take the lock. */
void make_handle(struct call *call, word handle, word place, uint64_t since, bool is_permanent);
uint32_t free_handle(struct call *call, word handle, word place);

/* requests.c. A place is where the program keeps a handle. Only lose_buffers is called under the lock. */
struct buffers {
    word first_bytes[2]; /* Each is 0 if there is no such buffer. */
    bool is_one_sided;
};
enum request_state { UNKNOWN_REQUEST, PERSISTENT_REQUEST, ACTIVE_REQUEST, ENDED_REQUEST };
bool is_first_request(const struct call *call);
void make_request(struct call *call, word handle, word place, struct buffers buffers, bool is_persistent);
void start_request(struct call *call, word handle, word place);
void complete_request(word handle, word place, uint64_t serial, bool only_if_persistent);
void doubt_request(word handle);
void doubt_one_sided_requests(void);
enum request_state free_request(word handle, word place);
void record_misused_request(int what, struct call *call, word handle);
bool has_buffer_in(word start, word end);
void lose_buffers(int what, word start, word end, uint64_t serial, uint32_t site);
/* With `slots`, it lists the events there so that they can be retracted, and the requests stay as they are. */
void report_active_requests(struct call *call, struct text *slots);

/* free_filter.c: a summary of what is held. It is changed under the lock, and read without it. */
enum { SMALL_BLOCK = 4096 };
extern struct free_filter {
    word glibc_mask; /* All ones while something is held, if the heap is glibc's. */
    word minus_start, minus_end; /* Negated, so that a heap checker does not take them for pointers. */
    word smallest;
    word safe_below; /* No block below this size, wherever it lies, contains a holding. */
    /* For each stretch of SMALL_BLOCK bytes, the holdings that a small block which starts there might contain. */
    uint32_t starts[4096];
    word era;                   /* This changes with each new holding, and so empties `harmless`. */
    word harmless[1 << 13];     /* Stretches in which no block contains a holding, each added to its era. */
} free_filter;
static inline word held_start(void) { return -LOAD(free_filter.minus_start); }
static inline word held_end(void) { return -LOAD(free_filter.minus_end); }
static inline uint32_t *starts_near(word address) {
    return &free_filter.starts[(address / SMALL_BLOCK) % COUNT(free_filter.starts)];
}
static inline word *harmless_entry(word block) { return &free_filter.harmless[block / SMALL_BLOCK % COUNT(free_filter.harmless)]; }
static inline bool is_harmless(const void *block) {
    return LOAD(*harmless_entry((word)block)) == (word)block / SMALL_BLOCK + LOAD(free_filter.era);
}
/* The same for the buffers of active requests. Their own lock guards these. */
extern bool has_buffers;
extern uint32_t buffer_counts[4096];
static inline uint32_t *buffers_near(word address) { return &buffer_counts[address / SMALL_BLOCK % COUNT(buffer_counts)]; }
static inline bool may_cover_a_buffer(word block, size_t size) {
    return LOAD(has_buffers) && (size > SMALL_BLOCK || LOAD(*buffers_near(block)) | LOAD(*buffers_near(block + size)));
}
void free_filter_add(const struct holding *holding);
void free_filter_remove(const struct holding *holding);
void free_filter_tighten(void);
extern bool is_glibc_heap;

/* locked_ranges.c and unloading.c. Call these under the lock. */
struct grant lock_grant(word start, word end);
void cut_lock(struct holding *holding, word start, word end, uint32_t site);
struct holding *lift_locks(word start, word end, uint32_t site);
void put_locks_back(struct holding *lifted, word moved_by);
void remember_code(const void *address);

/* nesting.c: the watched calls that a thread is in. */
bool is_inside_a_call(void);
void enter(struct call *call);
void leave(struct call *call);
/* One name for a function calls another, or a runtime calls its driver. */
static inline bool is_repeat(const struct call *call) { return call->outer && call->outer->interface == call->interface; }
/* mpool made the call, and has a table of its own. */
static inline bool is_self_recorded(const struct call *call) { return !call->is_counted && !call->outer; }
