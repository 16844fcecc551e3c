/* What the command reads: the journal, the record table, and the call stacks that they name. */
#pragma once

#include "process/process.h"

#define UNKNOWN_WORK UINTPTR_MAX /* What `work_done` returns when it cannot tell. */

/* One kind of thing that a library hands out. Handles of different interfaces never meet. */
struct interface {
    const char *name, *noun;        /* Reports say "block (MPI)". */
    bool (*succeeded)(word result); /* Reads a status. Without it, an int of 0 is success. */
    /* Where closing releases: counts the work that a handle's context has been given. It is called under the lock. */
    word (*work_done)(word handle, bool is_loss);
    int shut_down_status; /* What a release returns once the library has shut down, or 0. */
    bool handle_is_address;
    bool is_handle;         /* It stands for no memory, and a record's size is a number of handles. */
    bool allocates;         /* The handle is memory from the library, so releasing it is a kind of free. */
    bool checks_releases;   /* The library refuses a bad release, so one that it accepts is of something unwatched. */
    bool closing_releases;  /* Closing a context releases what is left in it, which is legal. */
    bool closing_is_unsure; /* What looks like the last close may not be, as a later release that succeeds proves. */
    bool ends_with_mapping; /* The kernel releases it when its memory is unmapped, which is legal. */
    bool fails_with_null;
    bool is_in_libc;
};
DECLARE_TABLE(const struct interface, interfaces);
static inline uint32_t interface_number(const struct interface *interface) { return ROW_NUMBER(interface, interfaces) + 1; }

/* One watched call, from its start to its return. */
struct call {
    const char *name;
    const struct interface *interface;
    void *target, *caller;
    word *arguments; /* There are always MAX_ARGUMENTS of them. */
    const word *return_slot; /* Where the stack has `caller`, if the call is frequent enough to be worth retracing. */
    word freed;              /* The handle that it is freeing. */
    const struct watched_system_call *system_call; /* This is NULL unless the target is syscall(). */
    bool is_counted; /* What it acquires is not already counted, by an outer call or by mpool. */
    bool is_excused; /* What it releases may have been acquired uncounted. */
    uint32_t site;
    uint64_t generation; /* Of the site's number. */
    bool is_late; /* The library has already shut down. */
    int error;
    struct call *outer;
    word checksum;
};

struct numbered { /* A site or an event, by the hash of what it says; or mlock's credits, by their address. */
    struct node by_hash;
    uint32_t number;
    struct numbered *next;
};
struct ledger_state {
    char stem[PATH_MAX];
    RecordTableHeader *table;
    size_t table_bytes, journal_bytes, kept_journal_bytes;
    struct node *events, *sites;
    struct numbered *unused_numbers;
    uint32_t site_count;
    uint64_t generation; /* Counts the times that unused sites were forgotten. */
    uint64_t memo[32768]; /* See stacks.c. */
    atomic_int python_readers; /* Threads that are reading their Python frames. The lock does not guard it. */
};
#define ledger STATE_AFTER(state, ledger_state)

/* ledger.c and sites.c: the journal and the record table. Call these under the lock. */
bool open_ledger(void);
void append_to_journal(struct text *lines);
void rewrite_journal(bool (*keeps)(const char *line, const void *context), const void *context);
struct numbered *intern(struct node **root, uint64_t hash);
void forget_number(struct node **root, struct numbered *entry);
uint32_t number_site(const struct text *frames);
/* Each marks the sites that it refers to, or returns false if it cannot tell now. */
typedef bool site_user(uint8_t *used);
DECLARE_TABLE(site_user *const, site_users);
void mark_site(uint8_t *used, uint64_t site);
Record *record_at(uint32_t slot);
uint32_t ledger_add(Record record);
void ledger_count_handle(void);
void ledger_resize(uint32_t slot, word nbytes);
void ledger_end(uint32_t slot);
struct event {
    int what;
    const struct interface *interface;
    uint32_t site, made_site, released_site;
    word address, nbytes;
};
uint32_t ledger_event(struct event event);
void ledger_retract(uint32_t slot);
EXPORT int64_t leakcheck_watcher_pinned_bytes(void);

/* stacks.c and cpython.c: call stacks. Never call these under the lock, except python_frames_note. */
void number_stack(struct call *call);
void lock_with_site(struct call *call); /* Numbers the call's stack, and returns with the lock held. */
const char *python_frames_note(void);
bool python_is_exiting(void);
void wait_for_python_readers(void);
bool is_in_python(word address);
uint64_t python_hash(void); /* It is 0 if the thread has no Python frames. */
void put_python_frames(struct text *text);
DECLARE_TABLE(action *const, before_reading_python);
