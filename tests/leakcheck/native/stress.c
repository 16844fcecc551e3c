/* Threads, forks, signal handlers and the loader, all at once. Each thread and each child leaks one page. */
#include "cases.h"
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>

enum { THREADS = 4, FORKS = 20 };
static int rounds;
static char *for_handlers;
static _Atomic int handled;

static void on_timer(int number) {
    int error = errno;
    char *mine = for_handlers + handled++ % 1024 * getpagesize();
    mlock(mine, 1);
    munlock(mine, 1);
    errno = error;
}

static void *work(void *unused) {
    for (int round = 0; round < rounds; round++) {
        size_t nbytes = 64 + round % 50 * 100;
        char *block = malloc(nbytes), *mapping = pages(SIZE);
        CHECK(!mlock(block, nbytes) && !mlock(mapping, SIZE));
        free(realloc(malloc(nbytes), 2 * nbytes));
        CHECK(!munlock(mapping, SIZE) && !munlock(block, nbytes) && !munmap(mapping, SIZE));
        free(block);
    }
    CHECK(!mlock(pages(SIZE), 1)); // @thread
    return NULL;
}

int main(int argc, char **argv) {
    rounds = atoi(argv[1]);
    char *inherited = pages(SIZE);
    for_handlers = pages(1024 * getpagesize());
    CHECK(!mlock(inherited, SIZE));
    signal(SIGALRM, on_timer);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++) pthread_create(&threads[index], NULL, work, NULL);
    for (int index = 0, status; index < FORKS; index++) {
        dlclose(dlopen("libm.so.6", RTLD_NOW));
        pid_t child = fork();
        if (!child) _exit(munlock(inherited, SIZE) || mlock(pages(SIZE), 1)); // @child
        CHECK(waitpid(child, &status, 0) == child && !status);
    }
    for (int index = 0; index < THREADS; index++) pthread_join(threads[index], NULL);
    signal(SIGALRM, SIG_IGN);
    CHECK(handled && !munlock(inherited, SIZE));
}
