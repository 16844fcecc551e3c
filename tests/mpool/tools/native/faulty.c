/* A native transport that pins with mlock, and has the one fault that its options name. */
#define _GNU_SOURCE
#include <btl.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static char fault[64];
static int was_closed;
static uint64_t serials;
static btl_device device = {.struct_size = sizeof device, .name = "0", .active_ports = 1};
static const btl_device *const devices[] = {&device};

static int has(const char *name)
{
    return !strcmp(fault, name);
}

static void *poll_for_ever(void *unused)
{
    for (;;)
        pause();
    return unused;
}

static int faulty_open(const char *options, void **state, const btl_device *const **list, size_t *count)
{
    pthread_t thread;
    Dl_info self;
    snprintf(fault, sizeof fault, "%s", options);
    if (has("opens-once") && was_closed)
        return -EBUSY;
    if (has("leaves-a-thread"))
        pthread_create(&thread, NULL, poll_for_ever, NULL);
    if (has("stays-mapped") && dladdr(fault, &self))
        dlopen(self.dli_fname, RTLD_NOW);
    if (has("leaks-a-descriptor"))
        open("/dev/null", O_RDONLY);
    /* Locks do not nest, so it is wrong to say that regions may overlap. */
    device.flags = has("claims-overlap") ? 0 : BTL_NO_OVERLAP;
    *state = NULL;
    *list = devices;
    *count = 1;
    return 0;
}

static int faulty_reg(void *context, const btl_request *request, btl_key *key)
{
    if (has("hangs-in-register"))
        poll_for_ever(NULL);
    if (mlock(request->address, request->nbytes)) {
        int error = errno;
        munlock(request->address, request->nbytes);
        if (!has("hides-errors"))
            return -error;
    }
    *key = (btl_key){(uintptr_t)request->address, request->nbytes, ++serials};
    return 0;
}

static int faulty_dereg(void *context, const btl_key *key)
{
    if (has("crashes-in-deregister"))
        *(volatile int *)context = 0;
    if (!has("never-unpins"))
        munlock((void *)key->local, key->remote);
    return 0;
}

static int faulty_close(void *state)
{
    was_closed = 1;
    return 0;
}

const btl_component btl_component_v1 = {
    sizeof(btl_component), "faulty", faulty_open, faulty_reg, faulty_dereg, faulty_close,
};
