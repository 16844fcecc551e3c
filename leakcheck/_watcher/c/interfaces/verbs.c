/* libibverbs. The structures are the stable prefixes of its own. */
#include "interfaces/interfaces.h"

/* Inline calls such as ibv_reg_dm_mr make regions that we do not see, and the kernel refuses a bad one. */
INTERFACE(verbs) = {"verbs", "registration", .checks_releases = true, .fails_with_null = true};

struct verbs_region {
    word device, domain, address, nbytes;
};

struct verbs_attributes {
    size_t nbytes;
    int access;
    uint64_t fields;
};

static void hold_region(struct call *call, word handle, bool needs_its_memory) {
    const struct verbs_region *region = (const struct verbs_region *)handle;
    if (!region) return;
    struct grant grant = {handle, {region->device, region->domain}, needs_its_memory ? region->address : 0, region->nbytes};
    acquire(call, grant, NULL, 0);
}

/* The adapter follows an on-demand region's mappings, so those are free to go. */
static bool pins_its_memory(word access) {
    enum { ON_DEMAND = 1 << 6 };
    return !(access & ON_DEMAND);
}

static word register_region(struct call *call, bool needs_its_memory) {
    word region = forward(call);
    hold_region(call, region, needs_its_memory);
    return region;
}

static word on_verbs_register(struct call *call) { return register_region(call, pins_its_memory(call->arguments[3])); }
static word on_verbs_register_five(struct call *call) { return register_region(call, pins_its_memory(call->arguments[4])); }
static word on_verbs_register_dmabuf(struct call *call) { return register_region(call, false); }

static word on_verbs_register_attributes(struct call *call) {
    enum { HAS_ADDRESS = 1 << 1, HAS_DESCRIPTOR = 1 << 2 };
    const struct verbs_attributes *asked = (const void *)call->arguments[1];
    bool is_host_memory = asked && (asked->fields & (HAS_ADDRESS | HAS_DESCRIPTOR)) == HAS_ADDRESS;
    return register_region(call, is_host_memory && pins_its_memory(asked->access));
}

static word on_verbs_reregister(struct call *call) {
    word region = call->arguments[0];
    begin_releases(call, region, region + 1);
    word result = forward(call);
    bool had_address = finish_releases(call, region, region + 1, succeeded(call, result));
    if (succeeded(call, result)) hold_region(call, region, had_address);
    return result;
}

/* This leaves the region to another process that shares it, and cannot fail. */
static word on_verbs_unimport(struct call *call) {
    word region = call->arguments[0];
    begin_releases(call, region, region + 1);
    finish_releases(call, region, region + 1, true);
    return forward(call);
}

WATCH(ibv_reg_mr, verbs, on_verbs_register)
WATCH(ibv_reg_mr_iova, verbs, on_verbs_register_five)
WATCH(ibv_reg_mr_iova2, verbs, on_verbs_register_five)
WATCH(ibv_reg_buf_mr, verbs, on_verbs_register_five)
WATCH(ibv_reg_dmabuf_mr, verbs, on_verbs_register_dmabuf)
WATCH(ibv_reg_mr_ex, verbs, on_verbs_register_attributes)
WATCH(ibv_rereg_mr, verbs, on_verbs_reregister)
WATCH(ibv_dereg_mr, verbs, on_release)
WATCH(ibv_unimport_mr, verbs, on_verbs_unimport)
WATCH(ibv_dealloc_pd, verbs, on_close)
WATCH(ibv_close_device, verbs, on_close)
