/* Drives UCX's registration cache and mpool's C interface with the same loop. It is also the do-nothing
 * transport under mpool, as `ignore_region` is under UCX. */
#define _GNU_SOURCE
#include <limits.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/ioctl.h>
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
static void describe_region(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *text, size_t most) { *text = 0; }

/* Its regions are bare: a real transport adds its key to each, which mpool's figure includes. */
ucs_rcache_t *new_ucx_cache(void) {
    static const ucs_rcache_ops_t ops = {accept_region, ignore_region, describe_region};
    ucs_rcache_params_t params = {
        .region_struct_size = sizeof(ucs_rcache_region_t), .alignment = getpagesize(), .max_alignment = getpagesize(),
        .ucm_events = UCM_EVENT_VM_UNMAPPED, .ucm_event_priority = 1000, .ops = &ops,
        .flags = UCS_RCACHE_FLAG_NO_PFN_CHECK, .max_regions = ULONG_MAX, .max_size = SIZE_MAX, .max_unreleased = SIZE_MAX,
    };
    ucs_rcache_t *cache;
    return ucs_rcache_create(&params, "benchmark", NULL, &cache) == UCS_OK ? cache : NULL;
}

void *ucx_loop(void *argument) {
    struct job job = *(struct job *)argument;
    for (long round = 0; round < job.rounds; round++)
        for (long i = 0; i < job.count; i++) {
            ucs_rcache_region_t *region;
            if (ucs_rcache_get(job.cache, job.addresses[i], job.nbytes, PROT_READ | PROT_WRITE, NULL, &region)) abort();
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
            int64_t ticket = api->acquire(api->cache, job.addresses[i], job.nbytes, BTL_LOCAL_WRITE | MPOOL_HIT_ONLY, &region);
            if (ticket < 0 || api->release(api->cache, ticket)) abort();
        }
    return NULL;
}

/* The kernel check alone: an empty write-protect on the userfaultfd that `cache` stands for. */
void *check_loop(void *argument) {
    struct job job = *(struct job *)argument;
    struct uffdio_writeprotect nothing = {0};
    for (long i = 0; i < job.rounds * job.count; i++) ioctl((int)(long)job.cache, UFFDIO_WRITEPROTECT, &nothing);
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

static int open_devices(const char *options, void **state, const btl_device *const **devices, size_t *count) {
    static const btl_device device = {.struct_size = sizeof device, .name = "0", .active_ports = 1};
    static const btl_device *const all[] = {&device};
    *devices = all, *count = 1;
    return 0;
}
static int do_register(void *context, const btl_request *request, btl_key *key) { return *key = (btl_key){1, 2, 3}, 0; }
static int do_deregister(void *context, const btl_key *key) { return 0; }
static int do_close(void *state) { return 0; }

const btl_component btl_component_v1 = {sizeof(btl_component), "nothing", open_devices, do_register, do_deregister, do_close};
