/* Finds a function by reading the libraries' own symbol tables. dlsym takes the loader's lock, which a thread
 * may hold while a constructor waits for ours. A function can also be redirected by writing to those tables. */
#include "base/base.h"

struct tables {
    const uint32_t *hashes, *old_hashes;
    const ElfW(Verneed) *needs;
    const ElfW(Sym) *symbols;
    const char *names;
    const ElfW(Half) *versions;
    struct { const ElfW(Rela) *rows; size_t nbytes; } relocations[2];
};

static struct tables tables_of(const struct dl_phdr_info *info) {
    struct tables tables = {0};
    for (const ElfW(Phdr) *segment = info->dlpi_phdr; segment < info->dlpi_phdr + info->dlpi_phnum; segment++) {
        if (segment->p_type != PT_DYNAMIC) continue;
        for (const ElfW(Dyn) *entry = (void *)(info->dlpi_addr + segment->p_vaddr); entry->d_tag; entry++) {
            word value = entry->d_un.d_ptr; /* Already relocated, unless the segment is read-only. */
            const void *table = (void *)(value < info->dlpi_addr ? value + info->dlpi_addr : value);
            if (entry->d_tag == DT_GNU_HASH) tables.hashes = table;
            if (entry->d_tag == DT_HASH) tables.old_hashes = table;
            if (entry->d_tag == DT_VERNEED) tables.needs = table;
            if (entry->d_tag == DT_SYMTAB) tables.symbols = table;
            if (entry->d_tag == DT_STRTAB) tables.names = table;
            if (entry->d_tag == DT_VERSYM) tables.versions = table;
            if (entry->d_tag == DT_RELA) tables.relocations[0].rows = table;
            if (entry->d_tag == DT_RELASZ) tables.relocations[0].nbytes = value;
            if (entry->d_tag == DT_JMPREL) tables.relocations[1].rows = table;
            if (entry->d_tag == DT_PLTRELSZ) tables.relocations[1].nbytes = value;
        }
    }
    return tables;
}

enum { OLD_VERSION = 0x8000 };

static bool defines(struct tables tables, uint32_t index, const char *name) {
    bool is_old = tables.versions && tables.versions[index] & OLD_VERSION;
    return !is_old && tables.symbols[index].st_shndx != SHN_UNDEF && is_same(tables.names + tables.symbols[index].st_name, name);
}

/* The default version of `name`. Few libraries lack a GNU hash table, and theirs are read from end to end. */
static const ElfW(Sym) *symbol_named(struct tables tables, const char *name) {
    enum { LAST_IN_CHAIN = 1 };
    if (!tables.hashes) {
        for (uint32_t index = 1; tables.old_hashes && index < tables.old_hashes[1]; index++)
            if (defines(tables, index, name)) return &tables.symbols[index];
        return NULL;
    }
    const struct {
        uint32_t bucket_count, first_symbol, filter_words, filter_shift;
        word filter[];
    } *header = (const void *)tables.hashes;
    const uint32_t *buckets = (const uint32_t *)(header->filter + header->filter_words);
    const uint32_t *chains = buckets + header->bucket_count;
    uint32_t hash = hash_name(name);
    for (uint32_t index = header->bucket_count ? buckets[hash % header->bucket_count] : 0; index; index++) {
        if (defines(tables, index, name)) return &tables.symbols[index];
        if (chains[index - header->first_symbol] & LAST_IN_CHAIN) break;
    }
    return NULL;
}

struct inquiry {
    const char *name;
    void *found;
    const struct link_map *library;
};

/* Stops the search, with 1, where only the loader can tell. */
static int look_in(struct dl_phdr_info *info, size_t size, void *context) {
    struct inquiry *inquiry = context;
    if (!*info->dlpi_name) return 0; /* The program's own definition comes before ours, not after. */
    struct tables tables = tables_of(info);
    const ElfW(Sym) *symbol = symbol_named(tables, inquiry->name);
    void *function = symbol ? (void *)(info->dlpi_addr + symbol->st_value) : NULL;
    if (!function || is_ours(function)) return 0;
    if (inquiry->found || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC) return 1;
    inquiry->found = function;
    return 0;
}

/* NULL unless exactly one library, besides us, defines the function. */
void *sole_definition(const char *name) {
    struct inquiry inquiry = {name};
    return each_library(look_in, &inquiry) ? NULL : inquiry.found;
}

static int look_in_one(struct dl_phdr_info *info, size_t size, void *context) {
    struct inquiry *inquiry = context;
    if (info->dlpi_name != inquiry->library->l_name) return 0;
    const ElfW(Sym) *symbol = symbol_named(tables_of(info), inquiry->name);
    inquiry->found = symbol ? (void *)(info->dlpi_addr + symbol->st_value) : NULL;
    return 1;
}

/* In the very library that holds `address`. */
void *definition_beside(const void *address, const char *name) {
    struct inquiry inquiry = {name, .library = address ? object_at(address) : NULL};
    if (inquiry.library) each_library(look_in_one, &inquiry);
    return inquiry.found;
}

/* Stores a word in a library, and leaves its page as the loader did. On Arm the linker puts a library's symbol table
 * in the segment of its code. Such a page stays executable throughout, since another thread may be running in it. */
static bool overwrite(const struct dl_phdr_info *info, const void *place, word value) {
    long protection = PROT_NONE;
    bool is_sealed = false;
    for (const ElfW(Phdr) *segment = info->dlpi_phdr; segment < info->dlpi_phdr + info->dlpi_phnum; segment++) {
        word start = info->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type == PT_GNU_RELRO) is_sealed = (word)place >= page_floor(start) && (word)place < page_floor(end);
        if (segment->p_type == PT_LOAD && (word)place >= start && (word)place < end)
            protection = PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
    }
    word page = page_floor((word)place);
    if (!protection || (word)place % sizeof value || kernel(SYS_mprotect, page, page_bytes, protection | PROT_WRITE)) return false;
    STORE(*(word *)place, value);
    kernel(SYS_mprotect, page, page_bytes, is_sealed ? PROT_READ : protection);
    return true;
}

struct redirecting {
    struct redirection *rows, *end;
    const struct link_map *owner;
};

static int redirect_definitions(struct dl_phdr_info *info, size_t size, void *context) {
    const struct redirecting *job = context;
    if (info->dlpi_name != job->owner->l_name) return 0;
    struct tables tables = tables_of(info);
    for (struct redirection *row = job->rows; row < job->end; row++) {
        const ElfW(Sym) *symbol = symbol_named(tables, row->name);
        if (!symbol) continue;
        if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC) return 1;
        __atomic_store_n(&row->original, (void *)(info->dlpi_addr + symbol->st_value), __ATOMIC_SEQ_CST);
        if (!overwrite(info, &symbol->st_value, (word)row->replacement - info->dlpi_addr)) return 1;
    }
    return 0;
}

/* Two names may have one address, so a reference must match in both. */
static int redirect_references(struct dl_phdr_info *info, size_t size, void *context) {
    const struct redirecting *job = context;
    struct tables tables = tables_of(info);
    for (size_t table = 0; table < COUNT(tables.relocations); table++) {
        for (size_t index = 0; index < tables.relocations[table].nbytes / sizeof(ElfW(Rela)); index++) {
            const ElfW(Rela) *reference = &tables.relocations[table].rows[index];
            if (!ELF64_R_SYM(reference->r_info)) continue;
            const char *name = tables.names + tables.symbols[ELF64_R_SYM(reference->r_info)].st_name;
            void **place = (void **)(info->dlpi_addr + reference->r_offset);
            for (const struct redirection *row = job->rows; row < job->end; row++)
                if (row->original && is_same(name, row->name) && *place == row->original &&
                    !overwrite(info, place, (word)row->replacement))
                    return 1;
        }
    }
    return 0;
}

/* Sends to our replacements exactly those calls that the loader binds, or has bound, to these functions of one
 * library. Returns whether it got them all. Call it from a constructor. */
bool redirect(const struct link_map *owner, struct redirection *rows, size_t count) {
    struct redirecting job = {rows, rows + count, owner};
    if (each_library(redirect_definitions, &job)) return false;
    real_dlsym(RTLD_NEXT, "free"); /* This waits out another thread's dlopen, whose pages we must not seal early. */
    return !each_library(redirect_references, &job);
}

/* Returns the version that a library asks for of one of its symbols, or NULL. */
static const char *version_wanted(struct tables tables, size_t symbol) {
    for (const ElfW(Verneed) *need = tables.versions ? tables.needs : NULL; need; need = need->vn_next ? (void *)need + need->vn_next : NULL) {
        const ElfW(Vernaux) *version = (void *)need + need->vn_aux;
        for (size_t index = 0; index < need->vn_cnt; index++, version = (void *)version + version->vna_next)
            if (version->vna_other == (tables.versions[symbol] & ~OLD_VERSION)) return tables.names + version->vna_name;
    }
    return NULL;
}

/* The loader binds two kinds of reference to our symbols that must not come to us. A weak one to a function that no
 * library has must be null. One to an old version must get that version, whose structures we cannot read. */
static int correct_library(struct dl_phdr_info *info, size_t size, void *context) {
    const struct corrections *how = context;
    if (how->only && info->dlpi_name != how->only->l_name) return 0;
    struct tables tables = tables_of(info);
    for (size_t table = 0; table < COUNT(tables.relocations); table++) {
        for (size_t index = 0; index < tables.relocations[table].nbytes / sizeof(ElfW(Rela)); index++) {
            const ElfW(Rela) *reference = &tables.relocations[table].rows[index];
            size_t number = ELF64_R_SYM(reference->r_info);
            if (!number || tables.symbols[number].st_shndx != SHN_UNDEF) continue;
            const char *name = tables.names + tables.symbols[number].st_name;
            void **place = (void **)(info->dlpi_addr + reference->r_offset);
            if (!table && !is_ours(*place)) continue; /* Only the second table's references are bound late. */
            const char *version = how->note_old_version ? version_wanted(tables, number) : NULL;
            bool is_weak = !table && ELF64_ST_BIND(tables.symbols[number].st_info) == STB_WEAK;
            if (!(is_weak || (version && strncmp(version, "GLIBC", 5))) || !how->is_watched(name)) continue;
            struct inquiry current = {name};
            if (each_library(look_in, &current)) continue;
            void *wanted = current.found && version ? dlvsym(RTLD_NEXT, name, version) : NULL;
            if (!current.found && is_weak) overwrite(info, place, 0);
            if (wanted && wanted != current.found && overwrite(info, place, (word)wanted))
                how->note_old_version(*info->dlpi_name ? info->dlpi_name : program_invocation_name);
        }
    }
    return 0;
}

void correct_references(struct corrections how) { each_library(correct_library, &how); }
