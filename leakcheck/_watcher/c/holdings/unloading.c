/* Sees a library go while registrations that it made, or that were made through it, are alive. */
#include "holdings/holdings.h"

/* Remembers an address that a holding was made from or through. There are few, so none is ever dropped. */
void remember_code(const void *address) {
    if (tree_find(held->code, (word)address)) return;
    struct node *node = allocate(sizeof *node);
    if (node) tree_insert(&held->code, node, (word)address, (word)address + 1);
}

static bool list_address(struct node *node, void *addresses) {
    put_bytes(addresses, &node->start, sizeof node->start);
    return false;
}

static void keep_where(bool is_loaded, struct text *addresses) {
    void **all = (void **)addresses->bytes;
    size_t kept = 0;
    for (size_t index = 0; index < addresses->size / sizeof *all; index++)
        if ((object_at(all[index]) != NULL) == is_loaded) all[kept++] = all[index];
    addresses->size = kept * sizeof *all;
}

static bool is_among(const void *address, const struct text *addresses) {
    for (size_t index = 0; index < addresses->size / sizeof address; index++)
        if (((void **)addresses->bytes)[index] == address) return true;
    return false;
}

/* Most unloads find nothing, and those write nothing, so the stack is taken between two passes. */
static void lose_code(struct call *call, const struct text *gone, uint64_t serial) {
    for (int pass = 0; pass < 2; pass++) {
        bool found = false;
        if (pass)
            lock_with_site(call);
        else
            lock();
        FOR_EACH(holding, holdings_with(0, UINTPTR_MAX)) {
            if (!holding->slot || holding->interface->is_handle || holding->loss || holding->lost_library || holding->serial > serial) continue;
            bool lost_maker = is_among(holding->maker, gone);
            if (!lost_maker && !is_among(holding->provider, gone)) continue;
            found = true;
            holding->lost_library = pass;
            if (pass) record_event(lost_maker ? EVENT_MAKER_UNLOADED : EVENT_PROVIDER_UNLOADED, holding, call->site);
        }
        unlock();
        if (!found) return;
    }
}

/* Looks afterwards, since a library's destructors may release what it holds. */
EXPORT int dlclose(void *handle) {
    struct call call = {.name = "dlclose", .target = next_dlclose()};
    struct text code = {0};
    if (is_watching() && LOAD(held->by_handle)) {
        lock();
        tree_search(held->code, 0, UINTPTR_MAX, list_address, &code);
        unlock();
        keep_where(true, &code);
    }
    unload_count++;
    int result = next_dlclose()(handle), error = errno;
    unload_count++;
    if (code.size) {
        uint64_t serial = current_serial(); /* Later holdings are of whatever is loaded there next. */
        keep_where(false, &code);
        if (code.size) lose_code(&call, &code, serial);
    }
    discard(&code);
    errno = error;
    return result;
}
