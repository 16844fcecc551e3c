/* Gives each distinct stack a number, and a line in the journal. Call these under the lock.
 *
 * A program may register from millions of stacks and release it all. So whenever the journal has doubled, it is
 * rewritten without the sites that nothing refers to. That starts a new generation, and a number that a call got
 * in an older one must not be stored: see lock_with_site. */
#include "ledger/ledger.h"

#define SITE_LINE "[\"native-site\","
enum { LEAST_GROWTH = 1 << 20 };

/* A set of sites has a bit for each number. */
void mark_site(uint8_t *used, uint64_t site) {
    if (site <= ledger->site_count) used[site / 8] |= 1 << site % 8;
}

static bool is_marked(const uint8_t *used, uint64_t site) { return site <= ledger->site_count && used[site / 8] & 1 << site % 8; }

static bool mark_event(struct node *node, void *used) {
    const Record *event = record_at(CONTAINER_OF(node, struct numbered, by_hash)->number);
    mark_site(used, event->site);
    mark_site(used, event->end_site);
    mark_site(used, event->link);
    return false;
}

static bool mark_used_sites(uint8_t *used) {
    tree_search(ledger->events, 0, UINTPTR_MAX, mark_event, used);
    FOR_ROWS(user, site_users)
        if (!(*user)(used)) return false;
    return true;
}

static bool is_needed(const char *line, const void *used) {
    return strncmp(line, SITE_LINE, strlen(SITE_LINE)) || is_marked(used, strtoull(line + strlen(SITE_LINE), NULL, 10));
}

static bool list_site(struct node *node, void *list) {
    struct numbered *site = CONTAINER_OF(node, struct numbered, by_hash);
    site->next = *(struct numbered **)list;
    *(struct numbered **)list = site;
    return false;
}

static void forget_unused_sites(void) {
    size_t nbytes = ledger->site_count / 8 + 1;
    uint8_t *used = map_memory(nbytes);
    if (!used) return ledger_fail(errno);
    STORE(ledger->generation, ledger->generation + 1);
    struct numbered *sites = NULL;
    if (mark_used_sites(used)) {
        rewrite_journal(is_needed, used);
        tree_search(ledger->sites, 0, UINTPTR_MAX, list_site, &sites);
    }
    for (struct numbered *site = sites, *rest; site; site = rest) {
        rest = site->next;
        if (!is_marked(used, site->number)) forget_number(&ledger->sites, site);
    }
    kernel(SYS_munmap, used, nbytes);
    ledger->kept_journal_bytes = ledger->journal_bytes;
}

uint32_t number_site(const struct text *frames) {
    if (frames->failed) ledger_fail(ENOMEM);
    if (!open_ledger()) return 0;
    if (ledger->journal_bytes > 2 * ledger->kept_journal_bytes + LEAST_GROWTH) forget_unused_sites();
    struct numbered *site = intern(&ledger->sites, hash_bytes(0, frames->bytes, frames->size));
    if (site && !site->number) {
        struct text line = {0};
        put_json(&line, SITE_LINE "%u,", site->number = ++ledger->site_count);
        put_bytes(&line, frames->bytes, frames->size);
        put(&line, "]\n");
        append_to_journal(&line);
    }
    return state->is_broken ? 0 : site->number;
}
