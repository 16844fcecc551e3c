/* Finds a function by reading the libraries' own symbol tables. dlsym takes the loader's lock, which a thread
 * may hold while a constructor waits for ours. */
#include "core/watcher.h"

struct tables {
    const uint32_t *hashes;
    const ElfW(Sym) *symbols;
    const char *names;
    const ElfW(Half) *versions;
};

static struct tables tables_of(const struct dl_phdr_info *info) {
    struct tables tables = {0};
    for (const ElfW(Phdr) *segment = info->dlpi_phdr; segment < info->dlpi_phdr + info->dlpi_phnum; segment++) {
        if (segment->p_type != PT_DYNAMIC) continue;
        for (const ElfW(Dyn) *entry = (void *)(info->dlpi_addr + segment->p_vaddr); entry->d_tag; entry++) {
            word value = entry->d_un.d_ptr; /* Already relocated, unless the segment is read-only. */
            const void *table = (void *)(value < info->dlpi_addr ? value + info->dlpi_addr : value);
            if (entry->d_tag == DT_GNU_HASH) tables.hashes = table;
            if (entry->d_tag == DT_SYMTAB) tables.symbols = table;
            if (entry->d_tag == DT_STRTAB) tables.names = table;
            if (entry->d_tag == DT_VERSYM) tables.versions = table;
        }
    }
    return tables;
}

/* The default version of `name`, through a GNU hash table. */
static const ElfW(Sym) *symbol_named(struct tables tables, const char *name) {
    enum { OLD_VERSION = 0x8000, LAST_IN_CHAIN = 1 };
    const struct {
        uint32_t bucket_count, first_symbol, filter_words, filter_shift;
        word filter[];
    } *header = (const void *)tables.hashes;
    const uint32_t *buckets = (const uint32_t *)(header->filter + header->filter_words);
    const uint32_t *chains = buckets + header->bucket_count;
    uint32_t hash = 5381;
    for (const char *at = name; *at; at++) hash = hash * 33 + (unsigned char)*at;
    for (uint32_t index = header->bucket_count ? buckets[hash % header->bucket_count] : 0; index; index++) {
        const ElfW(Sym) *symbol = &tables.symbols[index];
        bool is_old = tables.versions && tables.versions[index] & OLD_VERSION;
        if (!is_old && symbol->st_shndx != SHN_UNDEF && is_same(tables.names + symbol->st_name, name)) return symbol;
        if (chains[index - header->first_symbol] & LAST_IN_CHAIN) break;
    }
    return NULL;
}

struct inquiry {
    const char *name;
    void *found;
};

/* Stops the search, with 1, where only the loader can tell. */
static int look_in(struct dl_phdr_info *info, size_t size, void *context) {
    struct inquiry *inquiry = context;
    if (!*info->dlpi_name) return 0; /* The program's own definition comes before ours, not after. */
    struct tables tables = tables_of(info);
    if (!tables.hashes) return 1;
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
