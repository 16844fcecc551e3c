/* A transport that pins nothing and keeps books. They are in the test's memory, so they outlive dlclose.
 * Its options are their address. tests/books.py has the same struct. */
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "btl.h"

enum { MOST_KEYS = 1 << 16, MOST_LOGGED = 1 << 16 };

struct books {
    long flags;
    atomic_long is_open, inside, registers, deregisters, attempts;
    atomic_long calls_after_close, calls_side_by_side, wrong_keys;
    atomic_long register_errno, deregister_errno; /* For the next call only. */
    atomic_long is_stalled, signal, most_live, deregister_microseconds, logged;
    atomic_long log[MOST_LOGGED][2]; /* An address, and a size that is negative for a deregister. */
    atomic_long live[MOST_KEYS];
};

static void enter(struct books *books) {
    books->attempts++;
    if (books->inside++ && !(books->flags & BTL_CONCURRENT)) books->calls_side_by_side++;
    while (books->is_stalled) usleep(200);
}

static int leave(struct books *books, int status) {
    if (!books->is_open) books->calls_after_close++;
    books->inside--;
    return status;
}

static void write_down(struct books *books, long address, long nbytes) {
    long line = books->logged++;
    if (line >= MOST_LOGGED) return;
    books->log[line][0] = address;
    books->log[line][1] = nbytes;
}

static int do_register(void *context, const btl_request *request, btl_key *key) {
    struct books *books = context;
    enter(books);
    long failure = atomic_exchange(&books->register_errno, 0), signal = atomic_exchange(&books->signal, 0);
    if (!failure && books->most_live && books->registers - books->deregisters >= books->most_live) failure = ENOMEM;
    if (failure) return leave(books, -failure);
    long serial = ++books->registers, slot = serial % MOST_KEYS;
    for (long vacant = 0; !atomic_compare_exchange_strong(&books->live[slot], &vacant, request->nbytes); vacant = 0)
        slot = (slot + 1) % MOST_KEYS;
    *key = (btl_key){slot, (uint64_t)request->address, request->access};
    write_down(books, key->remote, request->nbytes);
    if (signal) raise(signal);
    return leave(books, 0);
}

static int do_deregister(void *context, const btl_key *key) {
    struct books *books = context;
    enter(books);
    if (books->deregister_microseconds) usleep(books->deregister_microseconds);
    long failure = atomic_exchange(&books->deregister_errno, 0);
    if (failure) return leave(books, -failure);
    long nbytes = atomic_exchange(&books->live[key->local % MOST_KEYS], 0);
    books->wrong_keys += !nbytes;
    books->deregisters++;
    write_down(books, key->remote, -nbytes);
    return leave(books, 0);
}

struct opened { btl_device device; const btl_device *list; };

static int do_open(const char *options, void **state, const btl_device *const **devices, size_t *count) {
    struct books *books = (struct books *)strtoul(options, NULL, 10);
    struct opened *opened = *state = calloc(1, sizeof *opened);
    opened->device = (btl_device){sizeof(btl_device), "0", books, .active_ports = 1, .flags = books->flags};
    opened->list = &opened->device;
    *devices = &opened->list, *count = 1;
    books->is_open = 1;
    return 0;
}

static int do_close(void *state) {
    struct books *books = ((struct opened *)state)->device.context;
    books->is_open = 0;
    books->calls_after_close += books->inside;
    free(state);
    return 0;
}

const btl_component btl_component_v1 = {sizeof(btl_component), "books", do_open, do_register, do_deregister, do_close};
