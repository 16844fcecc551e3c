/* This process's journal and table, made at first need. protocol.py describes what goes in them.
 * Slots are reused and sites and events are written once each, so balanced calls take no further disk.
 * No descriptor is kept, since the program may close it and reuse its number. */
#include "ledger/ledger.h"

enum { FIRST_TABLE_BYTES = 1 << 16, LARGEST_STEP = 1 << 23 };

static long open_ours(const char *suffix, long flags) {
    char *end = strchr(ledger->stem, 0);
    strcpy(end, suffix);
    long file = kernel(SYS_openat, (long)AT_FDCWD, ledger->stem, flags | O_CREAT | O_CLOEXEC, 0600L);
    *end = 0;
    if (file < 0) ledger_fail(errno);
    else kernel(SYS_fchmod, file, 0666L); /* The process may change its user. The folder keeps others out. */
    return file;
}

/* Going past RLIMIT_FSIZE would kill the program. */
static bool may_grow_to(size_t nbytes) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) || nbytes <= limit.rlim_cur) return true;
    ledger_fail(EFBIG);
    return false;
}

static void write_all(long file, const char *bytes, size_t size) {
    while (size) {
        long written = kernel(SYS_write, file, bytes, size);
        if (written <= 0) return ledger_fail(errno);
        bytes += written;
        size -= written;
    }
}

void append_to_journal(struct text *lines) {
    if (lines->failed) ledger_fail(ENOMEM);
    long file = state->is_broken ? -1 : open_ours(".journal", O_WRONLY | O_APPEND);
    if (file >= 0) {
        ledger->journal_bytes += lines->size;
        if (may_grow_to(ledger->journal_bytes)) write_all(file, lines->bytes, lines->size);
        kernel(SYS_close, file);
    }
    discard(lines);
}

/* The new journal takes the old one's name only when it is whole, so a kill on the way loses nothing. */
void rewrite_journal(bool (*keeps)(const char *line, const void *context), const void *context) {
    static char path[PATH_MAX], new_path[PATH_MAX];
    stpcpy(stpcpy(path, ledger->stem), ".journal");
    stpcpy(stpcpy(new_path, ledger->stem), ".new");
    struct text text = {0};
    put_file(&text, path);
    if (text.failed || text.size != ledger->journal_bytes + 1) ledger_fail(text.failed ? ENOMEM : EIO);
    long file = state->is_broken ? -1 : open_ours(".new", O_WRONLY | O_TRUNC);
    if (file >= 0) {
        size_t kept = 0;
        for (char *line = text.bytes, *end; (end = strchr(line, '\n')); line = end + 1) {
            if (!keeps(line, context)) continue;
            memmove(text.bytes + kept, line, end + 1 - line);
            kept += end + 1 - line;
        }
        if (may_grow_to(kept)) write_all(file, text.bytes, kept);
        kernel(SYS_close, file);
        if (!state->is_broken && kernel(SYS_renameat2, (long)AT_FDCWD, new_path, (long)AT_FDCWD, path, 0L)) ledger_fail(errno);
        ledger->journal_bytes = kept;
    }
    discard(&text);
}

static bool grow_table(void) {
    static const char zeros[4096];
    size_t old = ledger->table_bytes, size = old ? old + (old < LARGEST_STEP ? old : LARGEST_STEP) : FIRST_TABLE_BYTES;
    if (old && ledger->table->limit == MAX_RECORDS) ledger_fail(ENOSPC);
    long file = !state->is_broken && may_grow_to(size) ? open_ours(".0.book", O_RDWR | O_APPEND) : -1;
    if (file < 0) return false;
    /* Written now, because a store to a hole on a full disk is a SIGBUS. */
    for (size_t at = old; at < size && !state->is_broken; at += sizeof zeros) write_all(file, zeros, sizeof zeros);
    long address = -1;
    if (!state->is_broken) {
        address = old ? kernel(SYS_mremap, ledger->table, old, size, (long)MREMAP_MAYMOVE)
                      : kernel(SYS_mmap, 0L, size, (long)(PROT_READ | PROT_WRITE), (long)MAP_SHARED, file, 0L);
        if (address == -1) ledger_fail(errno);
    }
    kernel(SYS_close, file);
    if (address == -1) return false;
    size_t limit = (size - RECORDS_OFFSET) / sizeof(Record);
    ledger->table = (RecordTableHeader *)address;
    ledger->table_bytes = size;
    state->full_mark = &ledger->table->full;
    ledger->table->limit = limit < MAX_RECORDS ? limit : MAX_RECORDS;
    return true;
}

static uint64_t start_time(void) {
    struct text stat = {0};
    put_file(&stat, "/proc/self/stat");
    const char *at = stat.failed ? NULL : strrchr(stat.bytes, ')');
    for (int field = 2; at && field < 22; field++) at = strchr(at + 1, ' ');
    uint64_t started = at ? strtoull(at, NULL, 10) : 0;
    discard(&stat);
    return started;
}

static void put_rank(struct text *line) {
    static const char *const variables[] = {RANK_VARIABLES};
    for (size_t index = 0; index < COUNT(variables); index++) {
        const char *value = getenv(variables[index]);
        if (value && *value && strlen(value) < 10 && !value[strspn(value, "0123456789")])
            return put_json(line, "%u", atoi(value));
    }
    put(line, "null");
}

static void put_command(struct text *line) {
    struct text words = {0};
    put_file(&words, "/proc/self/cmdline");
    for (size_t at = 0; !words.failed && at + 1 < words.size; at += strlen(words.bytes + at) + 1)
        put_json(line, at ? ",%s" : "%s", words.bytes + at);
    discard(&words);
}

static void introduce_process(void) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    struct text lines = {0};
    put_json(&lines, "[\"process\",%lu,%lu,%u,%s,", (word)own_pid(), start_time(), parent_pid(), host);
    put_rank(&lines);
    put(&lines, ",[");
    put_command(&lines);
    put_json(&lines, "]]\n[\"watcher\",%lu]\n", num_callers);
    if (python_frames_note()) put_json(&lines, "[\"note\",%s]\n", python_frames_note());
    FOR_ROWS(row, interfaces)
        put_json(&lines, "[\"interface\",%u,%s,%s,%u,%u,%u]\n", interface_number(row), row->name, row->noun,
                 row->allocates, row->handle_is_address, row->is_handle);
    append_to_journal(&lines);
}

bool open_ledger(void) {
    if (ledger->table || state->is_broken) return !state->is_broken;
    struct timespec now; /* Tells apart the programs that one process runs in turn. */
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t pid = own_pid(), started = now.tv_sec * 1000000000ull + now.tv_nsec;
    write_number(stpcpy(write_number(stpcpy(stpcpy(ledger->stem, run_folder), "/"), pid), "-w"), started);
    introduce_process();
    if (!grow_table()) return false;
    ledger->table->version = VERSION;
    ledger->table->pid = own_pid();
    ledger->table->used = 1;
    __atomic_store_n(&ledger->table->magic, MAGIC, __ATOMIC_RELEASE);
    struct text line = {0};
    put_json(&line, "[\"book\",\"%lu-w%lu.0.book\"]\n", pid, started);
    append_to_journal(&line);
    return !state->is_broken;
}

/* Finds or adds the entry for a hash. A new entry has the number 0. */
struct numbered *intern(struct node **root, uint64_t hash) {
    struct node *known = tree_find(*root, hash);
    if (known) return CONTAINER_OF(known, struct numbered, by_hash);
    struct numbered *made = ledger->unused_numbers;
    if (made)
        ledger->unused_numbers = made->next;
    else if (!(made = allocate(sizeof *made)))
        return NULL;
    made->number = 0;
    tree_insert(root, &made->by_hash, hash, hash);
    return made;
}

void forget_number(struct node **root, struct numbered *entry) {
    tree_remove(root, &entry->by_hash);
    entry->next = ledger->unused_numbers;
    ledger->unused_numbers = entry;
}

Record *record_at(uint32_t slot) { return (Record *)((char *)ledger->table + RECORDS_OFFSET) + slot; }

/* A process killed at any point leaves the record whole or vacant. */
static uint32_t store(Record record) {
    if (!record.site || !open_ledger()) return 0;
    uint32_t slot = ledger->table->first_vacant ? ledger->table->first_vacant : ledger->table->used;
    if (slot >= ledger->table->limit && !grow_table()) return 0;
    if (slot == ledger->table->used)
        ledger->table->used++;
    else
        ledger->table->first_vacant = record_at(slot)->next;
    int64_t meaning = record.state;
    record.state = VACANT;
    atomic_thread_fence(memory_order_release);
    *record_at(slot) = record;
    __atomic_store_n(&record_at(slot)->state, meaning, __ATOMIC_RELEASE);
    return slot;
}

static void add_pinned(int64_t nbytes) {
    RecordTableHeader *table = ledger->table;
    table->pinned_bytes += nbytes;
    if (table->pinned_bytes > table->peak_pinned_bytes) table->peak_pinned_bytes = table->pinned_bytes;
}

static bool is_memory(const Record *record) { return !__start_interfaces[record->owner - 1].is_handle; }

OUT_OF_LINE void ledger_count_handle(void) {
    if (open_ledger()) ++*(int64_t *)((char *)ledger->table + HANDLES_OFFSET);
}

uint32_t ledger_add(Record record) {
    uint32_t slot = store(record);
    if (!slot) return 0;
    if (!is_memory(&record)) return ledger_count_handle(), slot;
    ledger->table->total_made++;
    ledger->table->total_bytes += record.nbytes;
    add_pinned(record.nbytes);
    return slot;
}

void ledger_resize(uint32_t slot, word nbytes) {
    Record *record = record_at(slot);
    if (is_memory(record)) add_pinned(nbytes - record->nbytes);
    record->nbytes = nbytes;
}

static void vacate(uint32_t slot) {
    Record *record = record_at(slot);
    __atomic_store_n(&record->state, VACANT, __ATOMIC_RELEASE);
    atomic_thread_fence(memory_order_release);
    record->next = ledger->table->first_vacant;
    ledger->table->first_vacant = slot;
}

void ledger_end(uint32_t slot) {
    vacate(slot);
    if (!is_memory(record_at(slot))) return;
    ledger->table->total_ended++;
    add_pinned(-record_at(slot)->nbytes);
}

static struct numbered *entry_for(const Record *event) {
    uint64_t hash = hash_word(hash_word(hash_word(hash_word(0, event->next), event->site), event->end_site), event->link);
    return intern(&ledger->events, hash);
}

uint32_t ledger_event(struct event event) {
    Record record = {.state = FREED_BLOCK | NATIVE, .address = -event.address, .nbytes = event.nbytes,
                     .site = event.site, .epoch = 1, .owner = interface_number(event.interface), .next = event.what,
                     .link = event.released_site, .end_site = event.made_site};
    struct numbered *known = entry_for(&record);
    if (!known) return 0;
    if (known->number)
        record_at(known->number)->epoch++;
    else
        known->number = store(record);
    return known->number;
}

/* The table is gone if the call that is retracting has forked. */
void ledger_retract(uint32_t slot) {
    if (!ledger->table || slot >= ledger->table->used || --record_at(slot)->epoch) return;
    struct numbered *known = entry_for(record_at(slot));
    if (known) forget_number(&ledger->events, known);
    vacate(slot);
}

/* For the kernel check: the most that the table's records can have pinned, with a part page at either end. */
EXPORT int64_t leakcheck_watcher_pinned_bytes(void) {
    if (!is_watching()) return 0;
    lock();
    const RecordTableHeader *table = ledger->table;
    int64_t nbytes = table ? table->pinned_bytes + 2 * page_bytes * (table->total_made - table->total_ended) : 0;
    unlock();
    return nbytes;
}
