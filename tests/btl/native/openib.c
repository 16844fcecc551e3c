/* A native transport for tests, which really pins with mlock. Options are separated by spaces:
 *
 *   devices=NAME:PORTS,...   default hca0:2,hca1:0; may be empty
 *   log=PATH                 append a line for each call, and "unload" when the library is unmapped
 *   fail=CALL:ERRNO[:NTH]    the NTH (default 1; 0 is every) open, reg, dereg or close returns -ERRNO
 *   delay_us=N               sleep inside each reg and dereg
 *   flags= access= memory= alignment= max_region_bytes= max_regions=   the fields of every btl_device
 *
 * Log lines: "open", "reg DEVICE 0xADDRESS NBYTES", "dereg DEVICE 0xADDRESS NBYTES", "close live=N", "unload".
 * A call that fails logs "failed CALL ERRNO" instead. A key is {address, nbytes, serial}.
 */
#define _GNU_SOURCE
#include <btl.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef NAME
#define NAME "openib"
#endif

enum { MAX_DEVICES = 16 };
enum call { OPEN, REG, DEREG, CLOSE, CALLS };
static const char *const call_names[CALLS] = {"open", "reg", "dereg", "close"};

struct adapter {
    btl_device device;
    char name[32];
    struct state *state;
};

struct state {
    struct adapter adapters[MAX_DEVICES];
    const btl_device *devices[MAX_DEVICES];
    size_t count, live;
    unsigned delay_us;
    struct { int error; unsigned nth, seen; } faults[CALLS];
    char log[PATH_MAX];
};

struct region {
    struct region *next;
    struct adapter *adapter;
    char *start, *end;
    uint64_t serial;
    int pinned;
};

/* Locks do not nest, so all opens share one list. The mutex guards it, the fault counters and `live`. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;
static uint64_t serials;
static char last_log[PATH_MAX];

static void note(const char *path, const char *format, ...)
{
    int fd = *path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644) : -1;
    if (fd < 0)
        return;
    va_list arguments;
    va_start(arguments, format);
    vdprintf(fd, format, arguments);
    va_end(arguments);
    close(fd);
}

__attribute__((destructor)) static void note_unload(void)
{
    note(last_log, "unload\n");
}

static int failed(struct state *state, enum call call, int error)
{
    note(state->log, "failed %s %d\n", call_names[call], error);
    return -error;
}

static int injected(struct state *state, enum call call)
{
    pthread_mutex_lock(&mutex);
    int due = ++state->faults[call].seen == state->faults[call].nth || !state->faults[call].nth;
    pthread_mutex_unlock(&mutex);
    return due && state->faults[call].error ? failed(state, call, state->faults[call].error) : 0;
}

static int parse_fault(struct state *state, const char *text)
{
    char name[8];
    int error;
    unsigned nth = 1;
    if (sscanf(text, "%7[a-z]:%d:%u", name, &error, &nth) < 2)
        return -EINVAL;
    for (int call = 0; call < CALLS; call++)
        if (!strcmp(name, call_names[call])) {
            state->faults[call].error = error;
            state->faults[call].nth = nth;
            return 0;
        }
    return -EINVAL;
}

static int parse_devices(struct state *state, char *layout, btl_device traits)
{
    for (char *rest, *word = strtok_r(layout, ",", &rest); word; word = strtok_r(NULL, ",", &rest)) {
        struct adapter *adapter = &state->adapters[state->count];
        if (state->count == MAX_DEVICES || sscanf(word, "%31[^:]:%u", adapter->name, &traits.active_ports) != 2)
            return -EINVAL;
        traits.name = adapter->name;
        traits.context = adapter;
        adapter->device = traits;
        adapter->state = state;
        state->devices[state->count++] = &adapter->device;
    }
    return 0;
}

static int parse(struct state *state, char *options)
{
    char founding_layout[] = "hca0:2,hca1:0", *layout = founding_layout;
    btl_device traits = {.struct_size = sizeof traits};
    for (char *rest, *word = strtok_r(options, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        if (!strncmp(word, "devices=", 8))
            layout = word + 8;
        else if (!strncmp(word, "log=", 4))
            snprintf(state->log, sizeof state->log, "%s", word + 4);
        else if (!strncmp(word, "fail=", 5)) {
            if (parse_fault(state, word + 5))
                return -EINVAL;
        } else if (sscanf(word, "delay_us=%u", &state->delay_us) != 1 &&
                   sscanf(word, "flags=%u", &traits.flags) != 1 &&
                   sscanf(word, "access=%u", &traits.access) != 1 &&
                   sscanf(word, "memory=%u", &traits.memory) != 1 &&
                   sscanf(word, "alignment=%zu", &traits.alignment) != 1 &&
                   sscanf(word, "max_region_bytes=%zu", &traits.max_region_bytes) != 1 &&
                   sscanf(word, "max_regions=%zu", &traits.max_regions) != 1)
            return -EINVAL;
    }
    return parse_devices(state, layout, traits);
}

static int openib_open(const char *options, void **out, const btl_device *const **devices, size_t *count)
{
    struct state *state = calloc(1, sizeof *state);
    char *words = strdup(options);
    int status = state && words ? parse(state, words) : -ENOMEM;
    free(words);
    if (status || (status = injected(state, OPEN))) {
        free(state);
        return status;
    }
    strcpy(last_log, state->log);
    note(state->log, "open\n");
    *out = state;
    *devices = state->devices;
    *count = state->count;
    return 0;
}

static void unpin(const struct region *gone)
{
    if (!gone->pinned)
        return;
    munlock(gone->start, gone->end - gone->start);
    for (struct region *other = regions; other; other = other->next)
        if (other->pinned && other->start < gone->end && gone->start < other->end)
            mlock(other->start, other->end - other->start);
}

static int begin(struct state *state, enum call call)
{
    if (state->delay_us)
        usleep(state->delay_us);
    return injected(state, call);
}

static int openib_reg(void *context, const btl_request *request, btl_key *key)
{
    struct adapter *adapter = context;
    struct state *state = adapter->state;
    int status = begin(state, REG);
    if (status)
        return status;
    struct region *region = malloc(sizeof *region);
    if (!region)
        return failed(state, REG, ENOMEM);
    char *start = request->address;
    pthread_mutex_lock(&mutex);
    *region = (struct region){
        regions, adapter, start, start + request->nbytes, ++serials, request->memory == BTL_MEMORY_HOST};
    if (region->pinned && mlock(start, request->nbytes)) {
        status = failed(state, REG, errno);
        unpin(region);
        free(region);
    } else {
        regions = region;
        state->live++;
        *key = (btl_key){(uintptr_t)start, request->nbytes, region->serial};
        note(state->log, "reg %s %p %zu\n", adapter->name, request->address, request->nbytes);
    }
    pthread_mutex_unlock(&mutex);
    return status;
}

static int openib_dereg(void *context, const btl_key *key)
{
    struct adapter *adapter = context;
    struct state *state = adapter->state;
    int status = begin(state, DEREG);
    if (status)
        return status;
    pthread_mutex_lock(&mutex);
    struct region **link = &regions;
    while (*link && ((*link)->serial != key->handle || (*link)->adapter != adapter))
        link = &(*link)->next;
    struct region *region = *link;
    if (region) {
        *link = region->next;
        unpin(region);
        state->live--;
        note(state->log, "dereg %s %p %td\n", adapter->name, (void *)region->start, region->end - region->start);
        free(region);
    } else
        status = failed(state, DEREG, EINVAL);
    pthread_mutex_unlock(&mutex);
    return status;
}

/* Regions that are still live stay pinned, so that a test sees them in VmLck. */
static int openib_close(void *opened)
{
    struct state *state = opened;
    int status = injected(state, CLOSE);
    if (status)
        return status;
    note(state->log, "close live=%zu\n", state->live);
    free(state);
    return 0;
}

const btl_component btl_component_v1 = {
    sizeof(btl_component), NAME, openib_open, openib_reg, openib_dereg, openib_close,
};
