/* UCX's protocol layer. The structure is the stable prefix of its own. */
#include "interfaces/interfaces.h"

static bool ucx_succeeded(word status) { return (int8_t)status == 0; }

INTERFACE(ucx) = {"UCX", "registration", ucx_succeeded};

struct ucx_range {
    uint64_t fields;
    word address, nbytes;
    unsigned flags;
};
enum { UCX_ADDRESS = 1, UCX_LENGTH = 2, UCX_FLAGS = 4, UCX_ALLOCATE = 2 };

static word on_ucx_map(struct call *call) {
    word result = forward(call);
    if (!succeeded(call, result)) return result;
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

static word on_ucx_unmap(struct call *call) { return release(call, call->arguments[1]); }

WATCH(ucp_mem_map, ucx, on_ucx_map)
WATCH(ucp_mem_unmap, ucx, on_ucx_unmap)
WATCH(ucp_cleanup, ucx, on_close)
