/* A libibverbs with one adapter, whose calls print their names. The environment shapes it:
 *
 *   REFUSED      the access flags for which ibv_reg_mr gives EOPNOTSUPP, as EFA's driver does
 *   FORK_STATUS  what ibv_is_fork_initialized says
 *   FORK_ERROR   what ibv_fork_init returns
 *   INTERRUPT    the call during which Ctrl-C arrives
 *
 * Like the real one, it writes its commands to the context's descriptor. */
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>
#undef ibv_reg_mr
#undef ibv_query_port

static struct ibv_device adapter, *adapters[] = {&adapter, NULL};
static struct ibv_context context;
static struct ibv_pd domain = {.context = &context};

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static void called(const char *name) {
    dprintf(1, "%s ", name);
    if (getenv("INTERRUPT") && !strcmp(name, getenv("INTERRUPT"))) raise(SIGINT);
}

static int command(void) { return write(context.cmd_fd, "command", 7) < 0 ? errno : 0; }

struct ibv_device **ibv_get_device_list(int *count) { *count = 1; return adapters; }
void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *device) { return "0"; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return setting("FORK_STATUS", IBV_FORK_UNNEEDED); }
int ibv_fork_init(void) { called("fork_init"); return setting("FORK_ERROR", 0); }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *owner) { called("alloc_pd"); return &domain; }
int ibv_dealloc_pd(struct ibv_pd *pd) { called("dealloc_pd"); return command(); }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    context = (struct ibv_context){.device = device, .cmd_fd = open("/dev/null", O_RDWR), .async_fd = eventfd(0, 0)};
    called("open_device");
    return &context;
}

int ibv_close_device(struct ibv_context *closed) {
    called("close_device");
    return close(closed->cmd_fd) | close(closed->async_fd);
}

int ibv_query_device(struct ibv_context *owner, struct ibv_device_attr *attributes) {
    attributes->phys_port_cnt = 1;
    return 0;
}

int ibv_query_port(struct ibv_context *owner, uint8_t port, struct _compat_ibv_port_attr *attributes) {
    ((struct ibv_port_attr *)attributes)->state = IBV_PORT_ACTIVE;
    return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t nbytes, int access) {
    errno = access & setting("REFUSED", 0) ? EOPNOTSUPP : command();
    return errno ? NULL : calloc(1, sizeof(struct ibv_mr));
}

int ibv_dereg_mr(struct ibv_mr *region) {
    free(region);
    return command();
}
