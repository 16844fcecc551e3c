/* Locks and unlocks from 2**DEPTH stacks in each of two threads, while earlier findings wait to be reported. */
#include "cases.h"
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

static int depth;

static void descend(char *page, int left) {
    if (!left) return CHECK(!mlock(page, 1) && !munlock(page, 1));
    descend(page, left - 1);
    descend(page, left - 1);
}

static void *walk(void *page) { return descend(page, depth), NULL; }

/* Each child leaks one lock, and is killed somewhere in its walk. */
static void kill_children(int count) {
    for (srand(1); count--;) {
        int ready[2];
        CHECK(!pipe(ready));
        pid_t child = fork();
        if (!child) {
            CHECK(!mlock(pages(SIZE), SIZE)); // @child
            close(ready[1]);
            for (char *page = pages(SIZE);;) walk(page);
        }
        close(ready[1]);
        CHECK(!read(ready[0], &(char){0}, 1) && !close(ready[0]));
        usleep(rand() % 40000);
        CHECK(!kill(child, SIGKILL) && wait(NULL) == child);
    }
}

int main(int argc, char **argv) {
    depth = atoi(argv[1]);
    if (argc > 2) return kill_children(atoi(argv[2])), 0;
    char *freed = malloc(SIZE), *released = pages(SIZE);
    CHECK(!mlock(pages(SIZE), SIZE)); // @made
    CHECK(!mlock(freed, SIZE));
    free(freed); // @freed
    munlock(freed, SIZE);
    CHECK(!mlock(released, SIZE));
    munlock(released, SIZE); // @released
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, walk, pages(SIZE)));
    walk(pages(SIZE));
    CHECK(!pthread_join(thread, NULL));
    munlock(released, SIZE); // @twice
    char line[256];
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (!strncmp(line, "RssAnon:", 8)) printf("%ld\n", atol(line + 8) * 1024);
}
