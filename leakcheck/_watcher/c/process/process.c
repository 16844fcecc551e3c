/* The run's settings, and the state that a forked child must not inherit. */
#include "process/process.h"

#ifndef MADV_WIPEONFORK
#define MADV_WIPEONFORK 18
#endif
enum { CHUNK_BYTES = 1 << 16 };

struct state *state;
char run_folder[PATH_MAX - 128];
size_t num_callers = DEFAULT_CALLERS;
bool is_under_valgrind;

OUT_OF_LINE void ledger_fail(int error) {
    static char intact[PATH_MAX], broken[PATH_MAX];
    if (state) {
        if (state->is_broken) return;
        state->is_broken = true;
        if (state->full_mark) *state->full_mark = 1;
    }
    stpcpy(stpcpy(intact, run_folder), "/" INTACT);
    char *end = write_number(stpcpy(stpcpy(broken, run_folder), "/" BROKEN "."), own_pid());
    write_number(stpcpy(end, "."), error);
    if (kernel(SYS_renameat2, (long)AT_FDCWD, intact, (long)AT_FDCWD, broken, 0L) && access(run_folder, W_OK))
        post_note(NOTE_SHUT_OUT, program_invocation_name);
}

static void wipe_state(void) { memset(state, 0, STATE_BYTES); }

static int is_valgrinds(struct dl_phdr_info *library, size_t size, void *unused) { return !!strstr(library->dlpi_name, "/vgpreload_core-"); }

static void join_run(void) {
    const char *folder = getenv(RUN_VARIABLE), *parent = getenv(PARENT_VARIABLE);
    const char *callers = getenv(CALLERS_VARIABLE);
    page_bytes = sysconf(_SC_PAGESIZE); /* References are corrected even outside a run. */
    if (!folder || strlen(folder) >= sizeof run_folder || access(folder, W_OK)) return;
    if (parent && *parent && atol(parent) != parent_pid()) return;
    strcpy(run_folder, folder);
    if (!open_board()) ledger_fail(errno);
    remember_run_variables();
    if (callers && atol(callers) > 0 && atol(callers) <= MAX_CALLERS) num_callers = atol(callers);
    is_under_valgrind = each_library(is_valgrinds, NULL);
    FOR_ROWS(row, on_joining) (*row)();
    state = map_memory(STATE_BYTES);
    if (!state)
        ledger_fail(errno);
    else if (kernel(SYS_madvise, state, STATE_BYTES, (long)MADV_WIPEONFORK))
        pthread_atfork(NULL, NULL, wipe_state);
}

/* Other libraries' constructors run before ours, and may already register memory. */
bool is_watching(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int error = errno;
    pthread_once(&once, join_run);
    errno = error;
    return state != NULL;
}

/* This runs before the program can change its environment or fork. */
__attribute__((constructor)) static void start_watching(void) { is_watching(); }

OUT_OF_LINE void lock(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pthread_mutex_lock(&state->mutex);
    state->signals = before;
    STORE(state->version, state->version + 1);
    atomic_thread_fence(memory_order_release);
}

OUT_OF_LINE void unlock(void) {
    sigset_t before = state->signals;
    __atomic_store_n(&state->version, state->version + 1, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&state->mutex);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void *allocate(size_t nbytes) {
    nbytes = align_up(nbytes, 16);
    if ((size_t)(state->spare_end - state->spare) < nbytes) {
        char *chunk = map_memory(CHUNK_BYTES);
        if (!chunk) {
            ledger_fail(errno);
            return NULL;
        }
        /* Valgrind takes any aligned word for a pointer, so our copies of addresses would make lost blocks look
         * reachable. It runs one thread at a time, so a word that is not aligned is never read half written. */
        state->spare = chunk + (is_under_valgrind ? 4 : 0);
        state->spare_end = chunk + CHUNK_BYTES;
    }
    state->spare += nbytes;
    return state->spare - nbytes;
}
