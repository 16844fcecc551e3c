/* Stands between the watcher and the real calls, and lets another thread act just before one of them returns. */
#include "cases.h"
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

void *(*meanwhile)(void *), *(*before_the_lock)(void *);

static void run_once(void *(**slot)(void *)) {
    void *(*work)(void *) = *slot;
    pthread_t thread;
    *slot = NULL;
    if (work) CHECK(!pthread_create(&thread, NULL, work, NULL) && !pthread_join(thread, NULL));
}

static long after(long result) {
    run_once(&meanwhile);
    return result;
}

/* The watcher blocks signals just before it takes its lock. */
int sigfillset(sigset_t *signals) {
    run_once(&before_the_lock);
    return ((int (*)(sigset_t *))dlsym(RTLD_NEXT, "sigfillset"))(signals);
}

#define FIVE_WORDS long a, long b, long c, long d, long e
#define DELAYED(name)                         \
    long delayed_##name(FIVE_WORDS) __asm__(#name); \
    long delayed_##name(FIVE_WORDS) { return after(((long (*)(FIVE_WORDS))dlsym(RTLD_NEXT, #name))(a, b, c, d, e)); }
DELAYED(munmap)
DELAYED(mremap)
DELAYED(dlclose)
DELAYED(io_uring_register_buffers_update_tag)
DELAYED(io_uring_unregister_buffers)

/* An MPI that always gives out the same block. */
int MPI_Alloc_mem(size_t nbytes, void *info, void **memory) {
    static char block[SIZE];
    *memory = block;
    return 0;
}

int MPI_Free_mem(void *memory) { return after(0); }
