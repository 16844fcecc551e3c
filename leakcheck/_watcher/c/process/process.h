/* This process's part in a run: its settings, its lock, and the programs that it starts.
 *
 * One lock guards the records. Signals are blocked under it, and it is never held across the program's code or memory,
 * the allocator, the loader or a cancellation point, so any thread or handler may wait for it. All that it
 * guards is in one mapping, which the kernel wipes in a forked child. */
#pragma once

#include "base/base.h"

/* process.c */
struct state {
    pthread_mutex_t mutex;
    sigset_t signals;
    uint64_t version; /* Odd while the lock is held. */
    char *spare, *spare_end;
    bool is_broken;
    int64_t *full_mark; /* Where the ledger's table says that it has missed something. */
};
extern struct state *state;
/* A higher layer's state follows that of the layer below, in the same mapping. */
enum { STATE_BYTES = 1 << 19 };
#define STATE_AFTER(lower, type) ((struct type *)((lower) + 1))
extern char run_folder[PATH_MAX - 128];
extern size_t num_callers;
extern bool is_under_valgrind;
DECLARE_TABLE(action *const, on_joining); /* These run before anything is recorded. */
bool is_watching(void);
void lock(void);
void unlock(void);
/* Call these under the lock. */
void *allocate(size_t nbytes); /* Returns zeroed memory that is never freed. */
void ledger_fail(int error);

/* tree.c: sets of intervals. Nodes are never unmapped, so a search that races with a change cannot fault. */
struct node {
    word start, end, reach; /* `reach` is the greatest end in this subtree. */
    struct node *left, *right;
};
typedef bool visitor(struct node *node, void *context);
void tree_insert(struct node **root, struct node *node, word start, word end);
void tree_remove(struct node **root, struct node *node);
struct node *tree_find(struct node *root, word key);
bool tree_search(struct node *root, word start, word end, visitor *stop_at, void *context);

/* board.c and programs.c */
bool open_board(void);
void post_note(char letter, const char *path);
void post_counted_exit(void);
void remember_run_variables(void);
long launch_by_system_call(long number, word a, word b, word c, word d, word e);
