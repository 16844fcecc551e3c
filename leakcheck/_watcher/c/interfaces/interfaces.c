/* What each watched call acquires or releases. The structures are the stable prefixes of the libraries' own. */
#include "core/watcher.h"

static word release(struct call *call, word handle) {
    if (!handle) return forward(call);
    begin_release(call, handle);
    word result = forward(call);
    finish_releases(call, handle, handle + 1, (int)result == 0);
    return result;
}

word on_release(struct call *call) { return release(call, call->arguments[0]); }

/* Looks first, since a library may abort when it finds registrations left. */
word on_close(struct call *call) {
    if (call->arguments[0]) close_context(call, call->arguments[0]);
    return forward(call);
}

/* MPI */

word on_mpi_alloc(struct call *call) {
    word result = forward(call), address = (int)result ? 0 : *(word *)call->arguments[2];
    if (address) acquire(call, (struct grant){address, {0}, address, call->arguments[0]}, NULL, 0);
    return result;
}

/* Looks afterwards, since attribute callbacks free memory from inside it. */
word on_mpi_finalize(struct call *call) {
    word result = forward(call);
    if (!call->outer) close_context(call, 0);
    return result;
}

/* verbs */

struct verbs_region {
    word device, domain, address, nbytes;
};

static void hold_region(struct call *call, word handle, bool needs_its_memory) {
    const struct verbs_region *region = (const struct verbs_region *)handle;
    if (!region) return;
    struct grant grant = {handle, {region->device, region->domain}, needs_its_memory ? region->address : 0, region->nbytes};
    acquire(call, grant, NULL, 0);
}

/* The adapter follows an on-demand region's mappings, so those are free to go. */
static word register_region(struct call *call, word access) {
    enum { ON_DEMAND = 1 << 6 };
    word region = forward(call);
    hold_region(call, region, !(access & ON_DEMAND));
    return region;
}

word on_verbs_register(struct call *call) { return register_region(call, call->arguments[3]); }
word on_verbs_register_iova(struct call *call) { return register_region(call, call->arguments[4]); }

word on_verbs_register_dmabuf(struct call *call) {
    word region = forward(call);
    hold_region(call, region, false);
    return region;
}

word on_verbs_reregister(struct call *call) {
    word region = call->arguments[0];
    begin_releases(call, region, region + 1);
    word result = forward(call);
    bool had_address = finish_releases(call, region, region + 1, (int)result == 0);
    if ((int)result == 0) hold_region(call, region, had_address);
    return result;
}

word on_verbs_deregister(struct call *call) {
    word region = call->arguments[0];
    uint32_t event = begin_release(call, region);
    word result = forward(call);
    finish_releases(call, region, region + 1, (int)result == 0);
    if (event && (int)result == 0) { /* The kernel knew it, so an inline call such as ibv_reg_dm_mr made it. */
        lock();
        ledger_retract(event);
        unlock();
    }
    return result;
}

/* UCX. A status is one signed byte. */

struct ucx_range {
    uint64_t fields;
    word address, nbytes;
    unsigned flags;
};
enum { UCX_ADDRESS = 1, UCX_LENGTH = 2, UCX_FLAGS = 4, UCX_ALLOCATE = 2 };

word on_ucx_map(struct call *call) {
    word result = forward(call);
    if ((int8_t)result) return result;
    const struct ucx_range *asked = (const struct ucx_range *)call->arguments[1];
    struct grant grant = {*(word *)call->arguments[2], {call->arguments[0]},
                          asked->fields & UCX_ADDRESS ? asked->address : 0, asked->fields & UCX_LENGTH ? asked->nbytes : 0};
    /* What UCX allocates is UCX's to unmap, so its address is of no interest. */
    if (asked->fields & UCX_FLAGS && asked->flags & UCX_ALLOCATE) grant.address = 0;
    /* All empty ranges, of all contexts, get one dummy handle. */
    grant.is_placeholder = asked->fields & UCX_LENGTH && !asked->nbytes;
    acquire(call, grant, NULL, 0);
    return result;
}

word on_ucx_unmap(struct call *call) {
    word region = call->arguments[1];
    begin_release(call, region);
    word result = forward(call);
    finish_releases(call, region, region + 1, (int8_t)result == 0);
    return result;
}

/* liburing. A `struct io_uring` may be moved, so a ring goes by its first field, which points into its queue.
 * Each slot of its buffer table has a handle after that of the table itself. */

enum { URING_HANDLES = 1 << 15 };

static word table_of(const struct call *call) { return *(const word *)call->arguments[0] * URING_HANDLES; }

static void hold_slots(struct call *call, unsigned first, word buffers, unsigned count) {
    word table = table_of(call);
    for (unsigned index = 0; index < count; index++) {
        const struct iovec *buffer = (const struct iovec *)buffers + index;
        if (buffer->iov_base) acquire(call, (struct grant){table + 1 + first + index, {table}}, buffer, 1);
    }
}

static word register_table(struct call *call, word buffers, unsigned count) {
    word result = forward(call);
    if ((int)result < 0) return result;
    acquire(call, (struct grant){.handle = table_of(call), .is_placeholder = true}, NULL, 0);
    hold_slots(call, 0, buffers, buffers ? count : 0);
    return result;
}

word on_uring_register(struct call *call) { return register_table(call, call->arguments[1], call->arguments[2]); }
word on_uring_register_tags(struct call *call) { return register_table(call, call->arguments[1], call->arguments[3]); }
word on_uring_register_sparse(struct call *call) { return register_table(call, 0, 0); }

/* Releases begin before the call, whose completions tell other threads that the buffers may go. */
word on_uring_update(struct call *call) {
    unsigned first = call->arguments[1], asked = call->arguments[4];
    word start = table_of(call) + 1 + first, end = start + asked;
    if (end > table_of(call) + URING_HANDLES) return forward(call); /* The kernel refuses it. */
    begin_releases(call, start, end);
    word result = forward(call);
    unsigned updated = (int)result > 0 ? (int)result : 0;
    finish_releases(call, start, start + updated, true);
    if (updated < asked) finish_releases(call, start, end, false);
    hold_slots(call, first, call->arguments[2], updated);
    return result;
}

word on_uring_unregister(struct call *call) {
    word table = table_of(call);
    begin_releases(call, table, table + URING_HANDLES);
    word result = forward(call);
    finish_releases(call, table, table + URING_HANDLES, (int)result == 0);
    if ((int)result == -ENXIO) {
        lock();
        unknown_release(call, table);
        unlock();
    }
    return result;
}

word on_uring_exit(struct call *call) {
    word table = table_of(call);
    if (table) {
        close_context(call, table);
        call->is_counted = false; /* So that a ring that never had buffers writes nothing. */
        begin_releases(call, table, table + URING_HANDLES);
        finish_releases(call, table, table + URING_HANDLES, true);
    }
    return forward(call);
}
