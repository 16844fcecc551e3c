/* Native threads that malloc, touch and free in bursts, so that arenas grow and shrink and mappings come and go. */
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { THREADS = 2, BLOCKS = 16, BURST = 64 };

static pthread_t threads[THREADS];
static atomic_int is_stopping;
static atomic_long rounds;

static void *churn(void *first_seed) {
    unsigned seed = (unsigned)(size_t)first_seed;
    char *blocks[BLOCKS] = {0};
    while (!is_stopping) {
        for (int i = 0; i < BURST; i++, rounds++) {
            char **block = &blocks[rand_r(&seed) % BLOCKS];
            size_t nbytes = (size_t)64 << rand_r(&seed) % 16;
            if (rand_r(&seed) % 4) {
                free(*block);
                *block = NULL;
            }
            if (!(*block = realloc(*block, nbytes))) abort();
            (*block)[0] = (*block)[nbytes - 1] = 1;
        }
        malloc_trim(0); /* This discards free pages in every arena, the test's own too. */
        usleep(1000);
    }
    for (int i = 0; i < BLOCKS; i++) free(blocks[i]);
    return NULL;
}

void start_churn(void) {
    is_stopping = rounds = 0;
    for (size_t i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, churn, (void *)i)) abort();
}

long stop_churn(void) {
    is_stopping = 1;
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    return rounds;
}
