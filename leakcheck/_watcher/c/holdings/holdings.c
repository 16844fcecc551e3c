/* What is registered now, by handle and by address. Uncounted holdings are kept too, out of the table, so that
 * their release is recognised wherever it comes from. */
#include "holdings/holdings.h"

static bool an_ancestor_held; /* Outside `state`, so that a forked child sees it. */

static bool has_range(const struct holding *holding) { return holding->slot && holding->grant.address; }

static void index_range(struct holding *holding) {
    if (!has_range(holding)) return;
    word address = holding->grant.address, nbytes = holding->grant.nbytes;
    tree_insert(&held->by_range, &holding->by_range, address, address + (nbytes ? nbytes : 1));
    free_filter_add(holding);
}

static void unindex_range(struct holding *holding) {
    if (!has_range(holding)) return;
    free_filter_remove(holding);
    tree_remove(&held->by_range, &holding->by_range);
}

uint64_t next_serial(void) {
    STORE(held->serial, held->serial + 1);
    return current_serial();
}

struct holding holding_for(const struct call *call, struct grant grant) {
    remember_code(call->caller);
    remember_code(call->target);
    return (struct holding){.grant = grant, .interface = call->interface, .site = call->is_counted ? call->site : 0,
                            .serial = next_serial(), .maker = call->caller, .provider = call->target,
                            .ends_with_mapping = call->interface->ends_with_mapping};
}

void note_acquisition(void) {
    if (held->holder) return;
    held->inherited_holdings = an_ancestor_held;
    STORE(held->holder, own_pid());
    an_ancestor_held = true;
}

struct holding *copy_holding(const struct holding *model) {
    struct holding *holding = held->unused;
    if (holding)
        held->unused = holding->next;
    else if (!(holding = allocate(sizeof *holding)))
        return NULL;
    /* Not the nodes, which a search without the lock may be reading. */
    size_t skipped = offsetof(struct holding, next);
    memcpy((char *)holding + skipped, (const char *)model + skipped, sizeof *holding - skipped);
    return holding;
}

/* A library with a cache gives out one handle several times. This passes over those that are being released. */
struct holding *newest_with(const struct interface *interface, word handle) {
    struct holding *newest = NULL;
    FOR_EACH(each, holdings_with(handle, handle + 1))
        if (each->interface == interface && !each->released_by && (!newest || each->serial > newest->serial)) newest = each;
    return newest;
}

void enroll(struct holding *holding) {
    if (!holding->interface->is_handle) note_acquisition();
    struct grant *grant = &holding->grant;
    /* An on-demand region can cover the whole address space, and pins none of it. */
    if (grant->nbytes >> 56) grant->address = grant->nbytes = 0;
    Record record = {.state = (grant->is_block ? BLOCK : REGISTRATION) | NATIVE, .nbytes = grant->nbytes, .site = holding->site,
                     .owner = interface_number(holding->interface), .link = holding->loss};
    if (!grant->is_placeholder) holding->slot = ledger_add(record);
    const struct holding *parent = holding->slot && grant->parent ? newest_with(holding->interface, grant->parent) : NULL;
    if (parent) record_at(holding->slot)->end_site = parent->slot;
    tree_insert(&held->by_handle, &holding->by_handle, grant->handle, grant->handle + 1);
    index_range(holding);
}

void hold(const struct holding *model) {
    struct holding *holding = copy_holding(model);
    if (holding) enroll(holding);
}

void move_holding(struct holding *holding, word address, word nbytes) {
    unindex_range(holding);
    holding->grant.address = address;
    holding->grant.nbytes = nbytes;
    if (holding->slot) ledger_resize(holding->slot, nbytes);
    index_range(holding);
}

void rename_holding(struct holding *holding, word handle) {
    tree_remove(&held->by_handle, &holding->by_handle);
    holding->grant.handle = handle;
    tree_insert(&held->by_handle, &holding->by_handle, handle, handle + 1);
}

/* One address can be a handle of two interfaces, as when MPI's memory is locked. */
static word past_release_key(const struct interface *interface, word handle) { return hash_word((word)interface, hash_word(0, handle)); }

static struct past_release *past_release_of(const struct interface *interface, word handle) {
    struct node *node = tree_find(held->past_by_handle, past_release_key(interface, handle));
    return node ? CONTAINER_OF(node, struct past_release, by_handle) : NULL;
}

void end_holding(struct holding *holding, uint32_t site) {
    struct past_release *past = past_release_of(holding->interface, holding->grant.handle);
    if (!past) {
        word key = past_release_key(holding->interface, holding->grant.handle);
        past = &held->past_releases[held->next_past_release++ % COUNT(held->past_releases)];
        if (held->next_past_release > COUNT(held->past_releases)) tree_remove(&held->past_by_handle, &past->by_handle);
        tree_insert(&held->past_by_handle, &past->by_handle, key, key);
    }
    past->made_site = holding->site;
    past->site = site;
    past->nbytes = holding->grant.nbytes;

    unindex_range(holding);
    free_filter_tighten();
    tree_remove(&held->by_handle, &holding->by_handle);
    if (holding->slot) ledger_end(holding->slot);
    holding->next = held->unused;
    held->unused = holding;
}

static bool list_by_handle(struct node *node, void *list) {
    struct holding *holding = CONTAINER_OF(node, struct holding, by_handle);
    holding->next = *(struct holding **)list;
    *(struct holding **)list = holding;
    return false;
}

static bool list_by_range(struct node *node, void *list) {
    return list_by_handle(&CONTAINER_OF(node, struct holding, by_range)->by_handle, list);
}

struct holding *holdings_with(word first_handle, word end_handle) {
    struct holding *list = NULL;
    tree_search(held->by_handle, first_handle, end_handle, list_by_handle, &list);
    return list;
}

struct holding *holdings_over(word start, word end) {
    struct holding *list = NULL;
    tree_search(held->by_range, start, end, list_by_range, &list);
    return list;
}

/* Locks that mremap has lifted are in no tree, so their sites would be missed. */
static bool mark_held_sites(uint8_t *used) {
    FOR_EACH(holding, holdings_with(0, UINTPTR_MAX)) mark_site(used, holding->site);
    for (size_t index = 0; index < COUNT(held->past_releases); index++) {
        mark_site(used, held->past_releases[index].made_site);
        mark_site(used, held->past_releases[index].site);
    }
    return !held->lifts;
}
ADD_ROW(site_users, mark_held_sites)

bool is_held(const struct interface *interface, word handle) {
    if (!LOAD(held->by_handle)) return false;
    lock();
    bool found = newest_with(interface, handle);
    unlock();
    return found;
}

uint32_t record_event(int what, const struct holding *holding, uint32_t site) {
    return ledger_event((struct event){what, holding->interface, site, holding->site, 0, holding->grant.address,
                                       holding->grant.nbytes});
}

static word work_done(const struct holding *holding, bool is_loss) {
    return holding->interface->work_done ? holding->interface->work_done(holding->grant.handle, is_loss) : 0;
}

/* Takes back a close that has turned out not to be the last. */
static void reopen(struct holding *holding) {
    if (!holding->loss || holding->lost_memory || !holding->interface->closing_is_unsure) return;
    record_at(holding->slot)->link = 0;
    ledger_retract(holding->loss);
    holding->loss = 0;
}

/* One mistake is one finding, so only the first loss is recorded. The holding's record points to it. */
void record_loss(int what, struct holding *holding, uint32_t site) {
    reopen(holding);
    if (holding->loss) return;
    holding->work_at_loss = work_done(holding, true);
    holding->loss = record_event(what, holding, site);
    record_at(holding->slot)->link = holding->loss;
}

/* Records the release of a handle that is not held, unless that is excused. Returns the event's slot, or 0. */
uint32_t unknown_release(const struct call *call, word handle) {
    if (call->is_excused) return 0;
    const struct past_release *past = past_release_of(call->interface, handle);
    if (past)
        return ledger_event((struct event){EVENT_RELEASED_AGAIN, call->interface, call->site, past->made_site,
                                           past->site, handle, past->nbytes});
    if (call->interface->is_handle) return 0; /* The library has other ways to give one out. */
    if (held->holder ? held->inherited_holdings : an_ancestor_held) return 0;
    return ledger_event((struct event){EVENT_RELEASED_UNKNOWN, call->interface, call->site, .address = handle});
}

void lock_for(struct call *call) {
    if (call->is_counted)
        lock_with_site(call);
    else
        lock();
}

/* Begins the release of every holding whose handle is in a range. */
void begin_releases(struct call *call, word first_handle, word end_handle) {
    lock_for(call);
    FOR_EACH(holding, holdings_with(first_handle, end_handle))
        if (holding->interface == call->interface) holding->released_by = call;
    unlock();
}

/* Ends the call's releases, or undoes them if it failed. Returns whether any of them had an address. */
bool finish_releases(struct call *call, word first_handle, word end_handle, bool succeeded) {
    bool had_address = false;
    lock_for(call);
    FOR_EACH(holding, holdings_with(first_handle, end_handle)) {
        if (holding->released_by != call) continue;
        holding->released_by = NULL;
        had_address |= holding->grant.address != 0;
        if (!succeeded) continue;
        reopen(holding);
        if (call->is_late && holding->slot && !holding->loss) record_event(EVENT_RELEASED_LATE, holding, call->site);
        end_holding(holding, call->site);
    }
    unlock();
    return had_address;
}

static bool depends_on(const struct holding *holding, word context) {
    const word *contexts = holding->grant.contexts;
    return context == ANY_CONTEXT || contexts[0] == ANY_CONTEXT || contexts[0] == context || contexts[1] == context;
}

static bool has_worked_since_loss(const struct holding *holding) {
    word before = holding->work_at_loss, now = work_done(holding, false);
    return before != now && before != UNKNOWN_WORK && now != UNKNOWN_WORK;
}

/* A program may tear down in either order. Memory that went first did no harm if no work came after it, so then
 * the error is taken back. */
static void release_by_closing(struct holding *holding, uint32_t site) {
    bool was_harmless = holding->loss && holding->interface->work_done && !has_worked_since_loss(holding);
    uint32_t retracted = was_harmless ? holding->loss : 0;
    if (!holding->loss || was_harmless) record_event(EVENT_RELEASED_BY_CLOSING, holding, site);
    end_holding(holding, site);
    if (retracted) ledger_retract(retracted);
}

/* Most closes find nothing, and those write nothing. So the first pass has no stack, and says whether one is needed. */
static bool close_pass(const struct interface *interface, word context, struct holding *list, uint32_t site) {
    bool needs_site = false;
    FOR_EACH(holding, list) {
        if (holding->interface != interface || holding->released_by || !depends_on(holding, context)) continue;
        if (!holding->slot) {
            if (interface->closing_releases) end_holding(holding, site);
        } else if (!site) {
            needs_site = true;
        } else if (interface->closing_releases) {
            release_by_closing(holding, site);
        } else {
            record_loss(EVENT_CLOSED, holding, site);
        }
    }
    return needs_site;
}

void close_handles(struct call *call, const struct interface *interface, word context, word first_handle, word end_handle) {
    lock();
    bool needs_site = close_pass(interface, context, holdings_with(first_handle, end_handle), 0);
    unlock();
    if (!needs_site) return;
    struct call closing = {call->name, interface, call->target}; /* An uncounted call must stay without a site. */
    lock_with_site(&closing);
    close_pass(interface, context, holdings_with(first_handle, end_handle), closing.site);
    unlock();
}

void close_context(struct call *call, const struct interface *interface, word context) {
    close_handles(call, interface, context, 0, UINTPTR_MAX);
}
