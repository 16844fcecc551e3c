/* Threads that use mpool.h and never Python, as a transport's progress threads do. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "mpool.h"

enum { THREADS = 3, PAGES = 24 };

_Atomic(const mpool_cache *) current;
atomic_long served, refused, wrong;
static atomic_int is_running;
static pthread_t threads[THREADS];
static char *first_page;

static char *page_at(unsigned number) { return first_page + 2L * getpagesize() * (number % PAGES); }

static void *progress(void *argument) {
    unsigned seed = (size_t)argument;
    while (is_running) {
        const mpool_cache *api = current;
        mpool_region region;
        char *page = page_at(rand_r(&seed));
        /* One thread may never take the GIL, and the others may. */
        int64_t ticket = api->acquire(api->cache, page, 64, BTL_LOCAL_WRITE | (argument ? 0 : MPOOL_NO_GIL), &region);
        if (ticket < 0) {
            wrong += ticket != -ENODEV && !(ticket == -EWOULDBLOCK && !argument);
            refused++;
            usleep(20);
            continue;
        }
        if (rand_r(&seed) % 8 == 0) api->invalidate(api->cache, page, 1);
        int status = api->release(api->cache, ticket);
        wrong += status ? status != -ENODEV : region.base != page || region.key.remote != (uint64_t)page;
        if (++served % 16 == 0) sched_yield();
    }
    return NULL;
}

void start_threads(char *pages) {
    first_page = pages, is_running = 1;
    for (size_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, progress, (void *)i);
}

void stop_threads(void) {
    is_running = 0;
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void *miss_every_page(void *argument) {
    const mpool_cache *api = argument;
    long done = 0;
    for (unsigned number = 0; number < PAGES; number++) {
        int64_t ticket = api->acquire(api->cache, page_at(number), 64, BTL_LOCAL_WRITE, NULL);
        done += ticket >= 0 && api->release(api->cache, ticket) == 0;
    }
    return (void *)done;
}

/* The caller keeps the GIL throughout. Returns how many misses the thread completed, or -1 if it is stuck. */
long miss_on_another_thread(const mpool_cache *api, char *pages) {
    pthread_t thread;
    void *done;
    struct timespec deadline = {time(NULL) + 20, 0};
    first_page = pages;
    pthread_create(&thread, NULL, miss_every_page, (void *)api);
    return pthread_timedjoin_np(thread, &done, &deadline) ? -1 : (long)done;
}
