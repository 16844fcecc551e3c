/* Follows the programs that a process starts. Each gets the run's variables back if they were dropped, and one that
 * we cannot get into is put on the board. This runs between vfork and exec, so it takes no lock and touches only its
 * stack. */
#include "process/process.h"

#define PRELOAD "LD_PRELOAD="
#define SANITIZER_OPTIONS "ASAN_OPTIONS="
enum { MAX_INTERPRETERS = 5, MAX_RUN_VARIABLES = 8 };
typedef word starter(SIX_WORDS);

static const char *library;
static char *run_variables[MAX_RUN_VARIABLES + 1];

static bool starts_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }
static bool is_run_variable(const char *entry) { return starts_with(entry, RUN_VARIABLE "=") || starts_with(entry, RUN_VARIABLE "_"); }

/* They are copied, since a program may write its title over its environment. */
void remember_run_variables(void) {
    static char copies[2 * PATH_MAX];
    char *spare = copies;
    size_t count = 0;
    for (char **entry = environ; entry && *entry && count < MAX_RUN_VARIABLES; entry++)
        if (is_run_variable(*entry) && strlen(*entry) < (size_t)(copies + sizeof copies - spare))
            spare = stpcpy(run_variables[count++] = spare, *entry) + 1;
}

/* Returns the file that execvp would run, or NULL. */
static const char *on_path(const char *name, char found[PATH_MAX]) {
    const char *folder = getenv("PATH") ?: "/bin:/usr/bin";
    for (const char *end;; folder = end + 1) {
        end = strchrnul(folder, ':');
        if (end - folder + strlen(name) + 2 < PATH_MAX) {
            stpcpy(stpcpy(mempcpy(found, folder, end - folder), end > folder ? "/" : ""), name);
            if (!access(found, X_OK)) return found;
        }
        if (!*end) return NULL;
    }
}

/* Returns what the start of a program's file says against preloading, as one of the NOTE_ letters, or 0. */
static OUT_OF_LINE char obstacle_in(const char *path, int depth) {
    extern const char __ehdr_start[] HIDDEN;
    const ElfW(Ehdr) *ours = (const void *)__ehdr_start;
    union { ElfW(Ehdr) elf; char bytes[2048]; } head = {0};
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode)) return 0;
    long file = kernel(SYS_openat, (long)AT_FDCWD, path, (long)(O_RDONLY | O_CLOEXEC));
    if (file >= 0) kernel(SYS_read, file, head.bytes, sizeof head - 1), kernel(SYS_close, file);
    if (starts_with(head.bytes, "#!")) {
        char *interpreter = head.bytes + 2 + strspn(head.bytes + 2, " \t");
        interpreter[strcspn(interpreter, " \t\n")] = 0;
        return depth < MAX_INTERPRETERS ? obstacle_in(interpreter, depth + 1) : 0;
    }
    if (starts_with(head.bytes, ELFMAG)) {
        bool is_like_us = !memcmp(head.elf.e_ident, ours->e_ident, EI_VERSION) && head.elf.e_machine == ours->e_machine;
        if (!is_like_us || memmem(head.bytes, sizeof head, MUSL_LOADER, strlen(MUSL_LOADER))) return NOTE_FOREIGN;
        /* If the headers lie further on, the program is taken to be dynamic. */
        bool is_dynamic = head.elf.e_phoff > sizeof head || head.elf.e_phoff + head.elf.e_phnum * sizeof(ElfW(Phdr)) > sizeof head;
        for (size_t index = 0; !is_dynamic && index < head.elf.e_phnum; index++)
            is_dynamic = ((const ElfW(Phdr) *)(head.bytes + head.elf.e_phoff))[index].p_type == PT_INTERP;
        if (!is_dynamic) return NOTE_STATIC;
    }
    bool is_marked = status.st_mode & (S_ISUID | S_ISGID) || kernel(SYS_getxattr, path, "security.capability", 0L, 0L) > 0;
    return is_marked ? NOTE_MAY_GAIN_PRIVILEGE : 0;
}

/* Returns whether the program may be given our library. Its loader would complain of one that it cannot load. */
static OUT_OF_LINE bool may_preload_into(const char *path, bool searches) {
    char found[PATH_MAX], whole[PATH_MAX] = "";
    if (path && searches && !strchr(path, '/')) path = on_path(path, found);
    bool is_shut_out = access(library, R_OK) || (state && access(run_folder, W_OK));
    char obstacle = is_shut_out ? NOTE_SHUT_OUT : path ? obstacle_in(path, 0) : 0;
    if (obstacle && path && !access(path, X_OK)) {
        if (*path != '/' && kernel(SYS_getcwd, whole, sizeof whole - 1) > 0) strcat(whole, "/");
        if (!starts_with(path, "/proc/self/fd/") || readlink(path, whole, sizeof whole - 1) < 0)
            strncat(whole, starts_with(path, "./") ? path + 2 : path, sizeof whole - 1 - strlen(whole));
        post_note(obstacle, whole);
    }
    return obstacle != NOTE_SHUT_OUT && obstacle != NOTE_FOREIGN;
}

/* Calls `start` with `arguments`, of which number `slot` is the environment. */
static word launch(const char *path, bool searches, starter *start, word arguments[6], int slot) {
    int error = errno;
    char **given = (char **)arguments[slot];
    const char *run = NULL, *preloads = "", *options = "";
    size_t count = 0;
    for (; given && given[count]; count++) {
        if (starts_with(given[count], RUN_VARIABLE "=")) run = given[count] + sizeof RUN_VARIABLE;
        if (starts_with(given[count], PRELOAD)) preloads = given[count] + strlen(PRELOAD);
        if (starts_with(given[count], SANITIZER_OPTIONS)) options = given[count] + strlen(SANITIZER_OPTIONS);
    }
    /* A leakcheck inside this run answers for its own children. */
    bool is_followed = state && (!run || !strcmp(run, run_folder));
    const char *ours = strstr(preloads, library);
    bool may_preload = (is_followed || ours) && may_preload_into(path, searches);
    char preload[sizeof PRELOAD + strlen(library) + 1 + strlen(preloads)];
    char sanitizer[sizeof SANITIZER_OPTIONS ANY_LINK_ORDER + 1 + strlen(options)];
    char *changed[count + MAX_RUN_VARIABLES + 3], **end = changed;
    *preload = *sanitizer = 0;
    if (ours && !may_preload) {
        const char *rest = ours + strlen(library);
        strcpy(mempcpy(stpcpy(preload, PRELOAD), preloads, ours - preloads), rest + !!*rest);
        *end++ = preload;
    } else if (is_followed && may_preload) {
        if (!ours) stpcpy(stpcpy(stpcpy(stpcpy(*end++ = preload, PRELOAD), library), *preloads ? ":" : ""), preloads);
        if (!strstr(options, ANY_LINK_ORDER))
            stpcpy(stpcpy(stpcpy(*end++ = sanitizer, SANITIZER_OPTIONS ANY_LINK_ORDER), *options ? ":" : ""), options);
        for (char **variable = run_variables; !run && *variable; variable++) *end++ = *variable;
    }
    if (end != changed) {
        for (size_t index = 0; index < count; index++) {
            bool is_replaced = (*preload && starts_with(given[index], PRELOAD)) ||
                               (*sanitizer && starts_with(given[index], SANITIZER_OPTIONS)) ||
                               (!run && is_run_variable(given[index]));
            if (!is_replaced) *end++ = given[index];
        }
        *end = NULL;
        arguments[slot] = (word)changed;
    }
    errno = error;
    return start(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
}

/* For the calls that name a program by a descriptor, or by a path from one. */
static word launch_at(int descriptor, const char *path, starter *start, word arguments[6], int slot) {
    char whole[32 + (path ? strlen(path) : 0)];
    if (path && *path != '/' && descriptor != AT_FDCWD) {
        stpcpy(stpcpy(write_number(stpcpy(whole, "/proc/self/fd/"), (unsigned)descriptor), *path ? "/" : ""), path);
        path = whole;
    }
    return launch(path, false, start, arguments, slot);
}

#define EACH_STARTER(X) X(execve) X(execvpe) X(fexecve) X(posix_spawn) X(posix_spawnp) X(system) X(popen) X(wordexp)
#define AS_POINTER(symbol) static starter *next_##symbol;
EACH_STARTER(AS_POINTER)

/* Another library's constructor may start a program before ours has run. */
__attribute__((constructor)) static void find_starters(void) {
    if (__atomic_load_n(&library, __ATOMIC_ACQUIRE)) return;
    is_watching();
#define AS_LOOKUP(symbol) STORE(next_##symbol, next_symbol(#symbol));
    EACH_STARTER(AS_LOOKUP)
    __atomic_store_n(&library, object_at(find_starters)->l_name, __ATOMIC_RELEASE);
}

static word raw_execve(SIX_WORDS) { return kernel(SYS_execve, a, b, c); }
static word raw_execveat(SIX_WORDS) { return kernel(SYS_execveat, a, b, c, d, e); }

OUT_OF_LINE long launch_by_system_call(long number, word a, word b, word c, word d, word e) {
    find_starters();
    word arguments[6] = {a, b, c, d, e};
    return number == SYS_execve ? launch((char *)a, false, raw_execve, arguments, 2) : launch_at(a, (char *)b, raw_execveat, arguments, 3);
}

#define EXPORT_AS(symbol, result)                              \
    EXPORT word exported_##symbol(SIX_WORDS) __asm__(#symbol); \
    word exported_##symbol(SIX_WORDS) { return find_starters(), result; }
#define WORDS(...) ((word[6]){__VA_ARGS__})

EXPORT_AS(execve, launch((char *)a, false, next_execve, WORDS(a, b, c), 2))
EXPORT_AS(execv, launch((char *)a, false, next_execve, WORDS(a, b, (word)environ), 2))
EXPORT_AS(execvpe, launch((char *)a, true, next_execvpe, WORDS(a, b, c), 2))
EXPORT_AS(execvp, launch((char *)a, true, next_execvpe, WORDS(a, b, (word)environ), 2))
EXPORT_AS(fexecve, launch_at(a, "", next_fexecve, WORDS(a, b, c), 2))
EXPORT_AS(execveat, launch_by_system_call(SYS_execveat, a, b, c, d, e))
EXPORT_AS(posix_spawn, launch((char *)b, false, next_posix_spawn, WORDS(a, b, c, d, e, f), 5))
EXPORT_AS(posix_spawnp, launch((char *)b, true, next_posix_spawnp, WORDS(a, b, c, d, e, f), 5))

#define EXPORT_WITH_A_LIST(symbol, searches, start, environment)                                    \
    EXPORT int symbol(const char *path, const char *first, ...) {                                   \
        va_list list;                                                                               \
        size_t count = 1;                                                                           \
        va_start(list, first);                                                                      \
        while (va_arg(list, char *)) count++;                                                       \
        word variables = (word)(environment);                                                       \
        va_end(list);                                                                               \
        const char *words[count + 1];                                                               \
        va_start(list, first);                                                                      \
        for (size_t index = 0; index <= count; index++) words[index] = index ? va_arg(list, char *) : first; \
        va_end(list);                                                                               \
        find_starters();                                                                            \
        return launch(path, searches, start, WORDS((word)path, (word)words, variables), 2);         \
    }
EXPORT_WITH_A_LIST(execl, false, next_execve, environ)
EXPORT_WITH_A_LIST(execlp, true, next_execvpe, environ)
EXPORT_WITH_A_LIST(execle, false, next_execve, va_arg(list, char **))

/* libc starts its shells past us and with the process's own environment, so that is what has to be put right. */
static word adopt_environment(SIX_WORDS) {
    for (char **entry = (char **)a; a != b && *entry; entry++) {
        if (!is_run_variable(*entry) && !starts_with(*entry, PRELOAD) && !starts_with(*entry, SANITIZER_OPTIONS)) continue;
        size_t length = strcspn(*entry, "=");
        char name[length + 1];
        *(char *)mempcpy(name, *entry, length) = 0;
        if ((*entry)[length]) setenv(name, *entry + length + 1, true);
    }
    return 0;
}

#define EXPORT_WITH_A_SHELL(symbol) \
    EXPORT_AS(symbol, (launch("/bin/sh", false, adopt_environment, WORDS((word)environ, (word)environ), 0), next_##symbol(a, b, c, d, e, f)))
EXPORT_WITH_A_SHELL(system)
EXPORT_WITH_A_SHELL(popen)
EXPORT_WITH_A_SHELL(wordexp)
