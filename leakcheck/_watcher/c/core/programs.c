/* Lists the programs that are started, so that the report can name those that we cannot get into.
 * This runs between vfork and exec, so it takes no lock and touches only its stack. */
#include "core/watcher.h"

/* One link for each path, however often it is run. A name with no slash is for the reader to find on PATH. */
static OUT_OF_LINE void list_program(const char *path, bool searches) {
    if (!state || !path) return;
    int error = errno;
    bool is_bare = searches && !strchr(path, '/');
    char whole[PATH_MAX] = "", link[strlen(run_folder) + 64];
    if (*path != '/' && !is_bare && kernel(SYS_getcwd, whole, sizeof whole - 1) > 0) strcat(whole, "/");
    if (strlen(whole) + strlen(path) < sizeof whole && (is_bare || !access(path, X_OK))) {
        strcat(whole, path);
        char *end = write_number(stpcpy(stpcpy(link, run_folder), "/"), hash_bytes(0, whole, strlen(whole)));
        strcpy(end, PROGRAM_SUFFIX);
        kernel(SYS_symlinkat, whole, (long)AT_FDCWD, link);
    }
    errno = error;
}

/* Symbol, the argument that names the program, and whether PATH is searched. */
#define EACH_LAUNCH(X)                                                          \
    X(execv, a, false) X(execve, a, false) X(execvp, a, true) X(execvpe, a, true) \
    X(posix_spawn, b, false) X(posix_spawnp, b, true)

#define AS_LAUNCH(symbol, path, searches)                                          \
    static word (*next_##symbol)(SIX_WORDS);                                       \
    __attribute__((constructor)) static void find_##symbol(void) {                 \
        STORE(next_##symbol, next_symbol(#symbol));                                 \
    }                                                                              \
    EXPORT word exported_##symbol(SIX_WORDS) __asm__(#symbol);                     \
    word exported_##symbol(SIX_WORDS) {                                            \
        if (!LOAD(next_##symbol)) find_##symbol();                                 \
        list_program((const char *)path, searches);                                \
        return next_##symbol(a, b, c, d, e, f);                                    \
    }
EACH_LAUNCH(AS_LAUNCH)
