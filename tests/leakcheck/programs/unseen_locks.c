/* Locks 4 MiB in a way that no hook sees. Each argument is a step to take after that. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SIZE = 4 << 20 };
static void *memory;
static volatile sig_atomic_t signals;

static void count(int number) { signals += number == SIGUSR1; }

static void *unlock_later(void *unused) {
    usleep(700000);
    munmap(memory, SIZE);
    return unused;
}

static void *end_the_process(void *unused) { exit(unused != NULL); }

int main(int argc, char **argv) {
    pthread_t thread;
    memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    if (memory == MAP_FAILED) return 1;
    for (int index = 1; index < argc; index++) {
        const char *step = argv[index];
        if (!strcmp(step, "wait")) usleep(500000);
        if (!strcmp(step, "unlock")) munmap(memory, SIZE);
        if (!strcmp(step, "signals")) {
            signal(SIGUSR1, count);
            for (int sent = 0; sent < 100; sent++) raise(SIGUSR1);
            if (signals != 100) return 2;
        }
        if (!strcmp(step, "main-thread-ends")) {
            pthread_create(&thread, NULL, unlock_later, NULL);
            pthread_exit(NULL);
        }
        if (!strcmp(step, "thread-exits")) {
            pthread_create(&thread, NULL, end_the_process, NULL);
            pause();
        }
    }
    return 0;
}
