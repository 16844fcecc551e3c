/* A transport, a pair of status functions and a libibverbs, whose calls print their names. Ctrl-C arrives during
 * the call that the environment's INTERRUPT names. */
#include <btl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int called(const char *name) {
    dprintf(1, "%s ", name);
    return strcmp(name, getenv("INTERRUPT")) ? 0 : raise(SIGINT);
}

int pin(void) { return called("reg"); }
int unpin(void) { return called("dereg"); }

static const btl_device device = {.struct_size = sizeof device, .name = "0", .active_ports = 1};
static const btl_device *const devices[] = {&device};

static int start(const char *options, void **state, const btl_device *const **list, size_t *count) {
    *list = devices;
    *count = 1;
    return called("open");
}
static int reg(void *context, const btl_request *request, btl_key *key) { return pin(); }
static int dereg(void *context, const btl_key *key) { return unpin(); }
static int stop(void *state) { return called("close"); }

const btl_component btl_component_v1 = {sizeof(btl_component), "interrupting", start, reg, dereg, stop};

static void *zeros[64];

void *ibv_reg_mr(void) { return pin() ? NULL : zeros; }
int ibv_dereg_mr(void) { return unpin(); }
const char *ibv_get_device_name(void) { return "0"; }
#define SUCCEEDS(name) int name(void) { return 0; }
#define GIVES_ZEROS(name) void *name(void) { return zeros; }
GIVES_ZEROS(ibv_get_device_list) GIVES_ZEROS(ibv_open_device) GIVES_ZEROS(ibv_alloc_pd)
SUCCEEDS(ibv_free_device_list) SUCCEEDS(ibv_close_device) SUCCEEDS(ibv_dealloc_pd)
SUCCEEDS(ibv_query_device) SUCCEEDS(ibv_query_port)
