/* Threads that discard a page each, for ever, so that some change to a watched mapping is always in flight. */
#include <pthread.h>
#include <sys/mman.h>

static void *discard(void *page) {
    for (;;) madvise(page, 1, MADV_DONTNEED);
    return NULL;
}

void start_discarding(char *pages, long page_bytes, int count) {
    pthread_t thread;
    for (int i = 0; i < count; i++) pthread_create(&thread, NULL, discard, pages + i * page_bytes);
}
