/* libfabric's calls are inline, and go through tables that its objects point to. So from fi_fabric on, each
 * fabric, domain and region gets a copy of its table with our functions in it. */
#include "interfaces/interfaces.h"

INTERFACE(libfabric) = {"libfabric", "registration"};

/* A table's first word is its size in bytes. These are the indexes of its functions. */
enum { FID_CLOSE = 1 };
enum { FABRIC_DOMAIN = 1, FABRIC_DOMAIN2 = 6 };
enum { MR_REG = 1, MR_REGV = 2, MR_REGATTR = 3 };
enum { MAX_WORDS = 32 };
#define FI_MR_DMABUF (1ull << 40)

struct fabric_object {
    word kind, context;
    void **fid_table, **table, **region_table; /* Only a domain has the last. */
};

struct region_attributes {
    const struct iovec *parts;
    size_t count;
};

struct dmabuf {
    word descriptor, offset, nbytes, base;
};

/* Objects inherited over a fork point to these, so they are kept outside `state`, and never change. */
static struct copy {
    struct copy *next;
    void *original[MAX_WORDS], *ours[MAX_WORDS];
} *copies;

static void *original(void **table, int index) { return CONTAINER_OF(table, struct copy, ours)->original[index]; }

/* `ours` has a function at each index to replace. */
static void intercept(void ***table, void *const ours[MAX_WORDS]) {
    struct copy wanted = {0};
    size_t nbytes = *table ? (size_t)(*table)[0] : 0;
    if (!nbytes || nbytes > sizeof wanted.original) return;
    memcpy(wanted.original, *table, nbytes);
    for (int index = 0; index < MAX_WORDS; index++) {
        if (ours[index] && wanted.original[index] == ours[index]) return; /* A cached object, met again. */
        wanted.ours[index] = ours[index] && wanted.original[index] ? ours[index] : wanted.original[index];
    }
    lock();
    struct copy *copy = copies;
    while (copy && (memcmp(copy->original, wanted.original, nbytes) || memcmp(copy->ours, wanted.ours, nbytes)))
        copy = copy->next;
    if (!copy && (copy = allocate(sizeof *copy))) {
        wanted.next = copies;
        *copy = wanted;
        __atomic_store_n(&copies, copy, __ATOMIC_RELEASE);
    }
    unlock();
    /* A provider may have given the same object to another thread, which must not find the copy half written. */
    if (copy) __atomic_store_n(table, copy->ours, __ATOMIC_RELEASE);
}

/* Defines `function`, which stands at `index` of a table of its first argument. The longest has nine arguments. */
#define IN_TABLE(function, name, table, index, handle)                                                             \
    static word function(SIX_WORDS, word g, word h, word i) {                                                      \
        void *target = original(((struct fabric_object *)a)->table, index), *caller = __builtin_return_address(0); \
        return run_call(&(struct call){name, &libfabric, target, caller, ARGUMENTS(a, b, c, d, e, f, g, h, i)}, handle); \
    }

IN_TABLE(close_region, "fi_close", fid_table, FID_CLOSE, on_release)

static void hold_fabric_region(struct call *call, struct fabric_object *region, const struct iovec *parts, size_t count) {
    intercept(&region->fid_table, (void *[MAX_WORDS]){[FID_CLOSE] = close_region});
    if (is_ours(region->fid_table[FID_CLOSE]))
        acquire(call, (struct grant){(word)region, {call->arguments[0]}}, parts, count);
}

static word register_parts(struct call *call, const struct iovec *parts, size_t count) {
    word result = forward(call);
    if (!(int)result) hold_fabric_region(call, *(struct fabric_object **)call->arguments[7], parts, count);
    return result;
}

static word on_register_one(struct call *call) {
    return register_parts(call, &(struct iovec){(void *)call->arguments[1], call->arguments[2]}, 1);
}

static word on_register_vector(struct call *call) { return register_parts(call, (void *)call->arguments[1], call->arguments[2]); }

static word on_register_attributes(struct call *call) {
    word result = forward(call);
    if ((int)result) return result;
    const struct region_attributes *asked = (const void *)call->arguments[1];
    struct fabric_object *region = *(struct fabric_object **)call->arguments[3];
    if (call->arguments[2] & FI_MR_DMABUF)
        hold_fabric_region(call, region, &(struct iovec){NULL, ((const struct dmabuf *)asked->parts)->nbytes}, 1);
    else
        hold_fabric_region(call, region, asked->parts, asked->count);
    return result;
}

IN_TABLE(register_one, "fi_mr_reg", region_table, MR_REG, on_register_one)
IN_TABLE(register_vector, "fi_mr_regv", region_table, MR_REGV, on_register_vector)
IN_TABLE(register_attributes, "fi_mr_regattr", region_table, MR_REGATTR, on_register_attributes)
IN_TABLE(close_domain, "fi_close", fid_table, FID_CLOSE, on_close)

static word on_domain(struct call *call) {
    word result = forward(call);
    if ((int)result) return result;
    struct fabric_object *domain = *(struct fabric_object **)call->arguments[2];
    intercept(&domain->fid_table, (void *[MAX_WORDS]){[FID_CLOSE] = close_domain});
    intercept(&domain->region_table, (void *[MAX_WORDS]){[MR_REG] = register_one, [MR_REGV] = register_vector,
                                                         [MR_REGATTR] = register_attributes});
    return result;
}

IN_TABLE(open_domain, "fi_domain", table, FABRIC_DOMAIN, on_domain)
IN_TABLE(open_domain2, "fi_domain2", table, FABRIC_DOMAIN2, on_domain)

/* A fabric that one provider opens under another is left alone. */
static word on_fabric(struct call *call) {
    word result = forward(call);
    if ((int)result || is_repeat(call)) return result;
    struct fabric_object *fabric = *(struct fabric_object **)call->arguments[1];
    intercept(&fabric->table, (void *[MAX_WORDS]){[FABRIC_DOMAIN] = open_domain, [FABRIC_DOMAIN2] = open_domain2});
    return result;
}

WATCH(fi_fabric, libfabric, on_fabric)
