/* Forks while other threads list the libraries, or hold the watcher's lock. Each child needs both. */
#include "cases.h"
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>

int MPI_Alloc_mem(size_t nbytes, void *info, void **memory), MPI_Free_mem(void *memory);
static _Atomic int is_over;

/* After each dlclose, the watcher looks for its functions again. */
static void *close_libraries(void *memory) {
    while (!is_over) {
        dlclose(dlopen("libc.so.6", RTLD_NOW));
        CHECK(!MPI_Alloc_mem(SIZE, NULL, &memory) && !MPI_Free_mem(memory));
    }
    return NULL;
}

static void *lock_pages(void *page) {
    while (!is_over) CHECK(!mlock(page, 1) && !munlock(page, 1));
    return NULL;
}

int main(int argc, char **argv) {
    char *memory = pages(SIZE);
    pthread_t closer, locker;
    CHECK(!mlock(memory, 1));
    pthread_create(&closer, NULL, close_libraries, NULL);
    pthread_create(&locker, NULL, lock_pages, pages(SIZE));
    for (int round = 0, status; round < atoi(argv[1]); round++) {
        pid_t child = fork();
        if (!child) {
            alarm(20);
            _exit(!dlopen("libm.so.6", RTLD_NOW) || mlock(memory, 1) || munlock(memory, 1));
        }
        CHECK(waitpid(child, &status, 0) == child && !status);
        if (!(child = vfork())) _exit(execv("/bin/true", argv));
        CHECK(waitpid(child, &status, 0) == child && !status);
    }
    is_over = 1;
    CHECK(!pthread_join(closer, NULL) && !pthread_join(locker, NULL) && !munlock(memory, 1));
}
