/* A caller of mpool.h that uses no Python. */
#include <pthread.h>

#include "mpool.h"

struct job { const mpool_cache *api; char *address; long rounds, failures; };

static void *hammer(void *argument) {
    struct job *job = argument;
    for (long round = 0; round < job->rounds; round++) {
        mpool_region region;
        int64_t ticket = job->api->acquire(job->api->cache, job->address, 64, BTL_REMOTE_READ | MPOOL_HIT_ONLY, &region);
        job->failures += ticket < 0 || (char *)region.base > job->address || job->api->release(job->api->cache, ticket);
    }
    return NULL;
}

/* Three threads take and release one region. Returns how many rounds failed. */
long hammer_on_threads(const mpool_cache *api, char *address, long rounds) {
    struct job jobs[3];
    pthread_t threads[3];
    long failures = api->struct_size != sizeof *api;
    for (int i = 0; i < 3; i++) {
        jobs[i] = (struct job){api, address, rounds, 0};
        pthread_create(&threads[i], NULL, hammer, &jobs[i]);
    }
    for (int i = 0; i < 3; i++) {
        pthread_join(threads[i], NULL);
        failures += jobs[i].failures;
    }
    return failures;
}
