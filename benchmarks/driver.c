/* Drives UCX's registration cache and mpool's C interface with the same loop. It is also the do-nothing
 * transport under mpool, as `ignore_region` is under UCX. */
#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>
#include <unistd.h>

#include "mpool.h"

struct job {
    void *cache;
    char **addresses;
    long count, rounds, nbytes;
    void *(*loop)(void *);
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static ucs_status_t accept_region(void *context, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region, uint16_t flags) {
    return UCS_OK;
}
static void ignore_region(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region) {}
static void merge_nothing(void *context, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region) {}
static void describe_region(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *text, size_t most) { *text = 0; }

/* Its regions are bare: a real transport adds its key to each, which mpool's figure includes. It takes a lock around
 * its LRU list only if it is told that threads share it. */
ucs_rcache_t *new_ucx_cache(long max_regions, int is_shared) {
    static const ucs_rcache_ops_t ops = {
        .mem_reg = accept_region, .mem_dereg = ignore_region, .merge = merge_nothing, .dump_region = describe_region,
    };
    ucs_rcache_params_t params;
    ucs_rcache_set_default_params(&params);
    params.ucm_events = UCM_EVENT_VM_UNMAPPED;
    params.ops = &ops;
    params.flags = UCS_RCACHE_FLAG_NO_PFN_CHECK | (is_shared ? UCS_RCACHE_FLAG_NEED_LRU_LOCK : 0);
    params.max_regions = max_regions ? max_regions : ULONG_MAX;
    ucs_rcache_t *cache;
    if (ucs_rcache_create(&params, "benchmark", NULL, &cache) != UCS_OK) abort();
    return cache;
}

void end_ucx_cache(ucs_rcache_t *cache) { ucs_rcache_destroy(cache); }

void *ucx_loop(void *argument) {
    struct job job = *(struct job *)argument;
    for (long round = 0; round < job.rounds; round++)
        for (long i = 0; i < job.count; i++) {
            ucs_rcache_region_t *region;
            if (ucs_rcache_get(job.cache, job.addresses[i], job.nbytes, job.nbytes, PROT_READ | PROT_WRITE, NULL, &region)) abort();
            ucs_rcache_region_put(job.cache, region);
        }
    return NULL;
}

void *mpool_loop(void *argument) {
    struct job job = *(struct job *)argument;
    const mpool_cache *api = job.cache;
    for (long round = 0; round < job.rounds; round++)
        for (long i = 0; i < job.count; i++) {
            mpool_region region;
            int64_t ticket = api->acquire(api->cache, job.addresses[i], job.nbytes, BTL_LOCAL_WRITE, &region);
            if (ticket < 0 || api->release(api->cache, ticket)) abort();
        }
    return NULL;
}

static atomic_int is_churning;
static long churned;

/* Maps a page, misses on it, and unmaps it, until it is told to stop. */
static void *churn(void *argument) {
    struct job job = *(struct job *)argument;
    char *page;
    job.addresses = &page, job.count = job.rounds = 1;
    for (churned = 0; is_churning; churned++) {
        page = mmap(NULL, job.nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        job.loop(&job);
        munmap(page, job.nbytes);
    }
    return NULL;
}

/* Seconds for `threads` threads to go `rounds` times through their own shares of the addresses. */
double measure(void *(*loop)(void *), void *cache, char **addresses, long count, long rounds, long threads) {
    struct job jobs[threads];
    pthread_t ids[threads];
    double start = now();
    for (long i = 0; i < threads; i++) {
        jobs[i] = (struct job){cache, addresses + i * (count / threads), count / threads, rounds, getpagesize()};
        pthread_create(&ids[i], NULL, loop, &jobs[i]);
    }
    for (long i = 0; i < threads; i++) pthread_join(ids[i], NULL);
    return now() - start;
}

/* The same, beside one more thread that misses and unmaps. `misses` gets how often it did. */
double measure_beside_misses(void *(*loop)(void *), void *cache, char **addresses, long count, long rounds, long threads, long *misses) {
    struct job job = {.cache = cache, .nbytes = getpagesize(), .loop = loop};
    pthread_t id;
    is_churning = 1;
    pthread_create(&id, NULL, churn, &job);
    double seconds = measure(loop, cache, addresses, count, rounds, threads);
    is_churning = 0;
    pthread_join(id, NULL);
    *misses = churned;
    return seconds;
}

static int open_devices(const char *options, void **state, const btl_device *const **devices, size_t *count) {
    static const btl_device device = {.struct_size = sizeof device, .name = "0", .active_ports = 1, .flags = BTL_CONCURRENT};
    static const btl_device *const all[] = {&device};
    *devices = all, *count = 1;
    return 0;
}
static int do_register(void *context, const btl_request *request, btl_key *key) { return *key = (btl_key){1, 2, 3}, 0; }
static int do_deregister(void *context, const btl_key *key) { return 0; }
static int do_close(void *state) { return 0; }

const btl_component btl_component_v1 = {sizeof(btl_component), "nothing", open_devices, do_register, do_deregister, do_close};
