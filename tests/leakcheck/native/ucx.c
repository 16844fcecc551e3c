#include "cases.h"
#include <ucp/api/ucp.h>

int main(int argc, char **argv) {
    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    CHECK(!ucp_init(&features, NULL, &context));
    char *memory = IS("freed") ? malloc(SIZE) : pages(SIZE);
    ucp_mem_map_params_t range = {
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        IS("allocated") ? NULL : memory, SIZE, IS("allocated") ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_h region;
    if (IS("empty")) { /* Every empty range gets one handle, whatever its context. */
        ucp_context_h other;
        range.length = 0;
        CHECK(!ucp_init(&features, NULL, &other) && !ucp_mem_map(other, &range, &region));
        CHECK(!ucp_mem_map(context, &range, &region) && !ucp_mem_unmap(other, region));
        ucp_cleanup(other);
        _exit(ucp_mem_unmap(context, region));
    }
    CHECK(!ucp_mem_map(context, &range, &region)); // @made
    if (IS("leak")) _exit(0);
    if (IS("unmapped")) munmap(memory, SIZE); // @unmapped
    if (IS("freed")) free(memory); // @freed
    if (!IS("closed")) CHECK(!ucp_mem_unmap(context, region)); // @released
    if (IS("worker")) _exit(ucp_worker_create(context, &(ucp_worker_params_t){0}, &(ucp_worker_h){0}));
    if (IS("twice")) ucp_mem_unmap(context, region); // @twice
    ucp_cleanup(context); // @closed
}
