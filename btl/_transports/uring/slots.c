/* Fills and empties the slots of a ring's buffer table, for Python and for C alike.
 *
 * Any thread may call at any time, with no lock: it claims a slot with one atomic operation.
 * Every function returns 0 or a negative errno.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../../btl.h"

enum { IO_URING_REGISTER = 427, BUFFERS_UPDATE = 16 }; /* The same on every architecture. */
enum { CLAIMED = -1 };                                 /* In place of a handle, while a slot changes. */

/* slots.py fills this in. */
struct table {
    const _Atomic int64_t *descriptor; /* The ring's, or -1. */
    int64_t mark;                      /* The signal that tells our descriptors from the program's. */
    _Atomic int64_t *handles;          /* One for each slot. An empty slot has 0. */
    uint64_t count;
    _Atomic int64_t last_handle;
    _Atomic uint64_t first_to_try;
};

/* The program may have closed our descriptor, and opened a ring of its own under the same number. */
static int set_slot(struct table *table, uint32_t slot, void *address, size_t nbytes) {
    int fd = *table->descriptor;
    if (fd < 0 || fcntl(fd, F_GETSIG) != table->mark) return -EBADF;
    struct iovec range = {address, nbytes};
    struct { /* io_uring_rsrc_update2, which older headers lack. */
        uint32_t offset, reserved;
        uint64_t data, tags;
        uint32_t count, also_reserved;
    } update = {.offset = slot, .data = (uintptr_t)&range, .count = 1};
    return syscall(IO_URING_REGISTER, fd, BUFFERS_UPDATE, &update, sizeof update) < 0 ? -errno : 0;
}

static int claim(struct table *table, uint64_t slot, int64_t handle) {
    return table->handles[slot] == handle && atomic_compare_exchange_strong(&table->handles[slot], &handle, CLAIMED);
}

static void end_claim(struct table *table, uint64_t slot, int64_t handle) {
    atomic_store_explicit(&table->handles[slot], handle, memory_order_release);
    atomic_store_explicit(&table->first_to_try, slot, memory_order_relaxed);
}

int btl_uring_fill(struct table *table, void *address, size_t nbytes, btl_key *key) {
    uint64_t slot = table->first_to_try;
    for (uint64_t tried = 1; !claim(table, slot, 0); tried++) {
        if (tried == table->count) return -ENOSPC;
        if (++slot == table->count) slot = 0;
    }
    int status = set_slot(table, slot, address, nbytes);
    *key = (btl_key){.local = slot, .handle = status ? 0 : ++table->last_handle};
    end_claim(table, slot, key->handle);
    return status;
}

int btl_uring_empty(struct table *table, uint64_t slot, int64_t handle) {
    if (slot >= table->count || handle <= 0 || !claim(table, slot, handle)) return -EINVAL;
    int status = set_slot(table, slot, NULL, 0);
    end_claim(table, slot, status ? handle : 0);
    return status;
}

/* The same two, as btl.h declares a transport's. */

int btl_uring_reg(void *table, const btl_request *request, btl_key *key) {
    return btl_uring_fill(table, request->address, request->nbytes, key);
}

int btl_uring_dereg(void *table, const btl_key *key) { return btl_uring_empty(table, key->local, key->handle); }
