/* HIP's pinned host memory. */
#include "interfaces/interfaces.h"

#define HIP_TRAITS .shut_down_status = 4, .handle_is_address = true, .checks_releases = true, .closing_releases = true
INTERFACE(hip_memory) = {"HIP", "block", HIP_TRAITS, .allocates = true};
INTERFACE(hip_registration) = {"HIP", "registration", HIP_TRAITS};

static word on_hip_allocate(struct call *call) {
    word result = forward(call);
    if (succeeded(call, result)) hold_memory(call, *(word *)call->arguments[0], call->arguments[1], ANY_CONTEXT);
    return result;
}

static word on_hip_register(struct call *call) {
    word result = forward(call);
    if (succeeded(call, result)) hold_memory(call, call->arguments[0], call->arguments[1], ANY_CONTEXT);
    return result;
}

static word on_hip_reset(struct call *call) {
    close_context(call, &hip_memory, ANY_CONTEXT);
    close_context(call, &hip_registration, ANY_CONTEXT);
    return forward(call);
}

WATCH(hipHostMalloc, hip_memory, on_hip_allocate)
WATCH(hipHostAlloc, hip_memory, on_hip_allocate)
WATCH(hipMallocHost, hip_memory, on_hip_allocate)
WATCH(hipMemAllocHost, hip_memory, on_hip_allocate)
WATCH(hipHostFree, hip_memory, on_release)
WATCH(hipFreeHost, hip_memory, on_release)
WATCH(hipFree, hip_memory, on_release_if_held) /* It is meant for device memory, but takes host memory too. */
WATCH(hipHostRegister, hip_registration, on_hip_register)
WATCH(hipHostUnregister, hip_registration, on_release)
WATCH(hipDeviceReset, hip_memory, on_hip_reset)
WATCH(hipGetProcAddress, hip_memory, on_lookup)
