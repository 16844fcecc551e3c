/* The pinned host memory of CUDA, and of HIP, which copies CUDA's calls. CUDA's runtime and driver share their
 * interfaces, so a runtime call that reaches the driver counts once, and either may release what the other made. */
#include "interfaces/interfaces.h"

#define GPU_TRAITS .shut_down_status = 4, .handle_is_address = true, .checks_releases = true, .closing_releases = true
INTERFACE(cuda_memory) = {"CUDA", "block", GPU_TRAITS, .allocates = true};
INTERFACE(cuda_registration) = {"CUDA", "registration", GPU_TRAITS};
INTERFACE(hip_memory) = {"HIP", "block", GPU_TRAITS, .allocates = true};
INTERFACE(hip_registration) = {"HIP", "registration", GPU_TRAITS};

static bool is_cuda(const struct call *call) { return call->interface == &cuda_memory || call->interface == &cuda_registration; }

static word current_context(const struct call *call) {
    int (*get_current)(word *) = call->is_counted && is_cuda(call) ? sole_definition("cuCtxGetCurrent") : NULL;
    word context;
    return get_current && !get_current(&context) ? context : ANY_CONTEXT;
}

static word on_gpu_allocate(struct call *call) {
    word result = forward(call);
    if (!(int)result) hold_memory(call, *(word *)call->arguments[0], call->arguments[1], current_context(call));
    return result;
}

static word on_gpu_register(struct call *call) {
    word result = forward(call);
    if (!(int)result) hold_memory(call, call->arguments[0], call->arguments[1], current_context(call));
    return result;
}

static word destroy_context(struct call *call, word context) {
    close_context(call, is_cuda(call) ? &cuda_memory : &hip_memory, context);
    close_context(call, is_cuda(call) ? &cuda_registration : &hip_registration, context);
    return forward(call);
}

static word on_cuda_destroy(struct call *call) {
    return call->arguments[0] ? destroy_context(call, call->arguments[0]) : forward(call);
}

/* We do not know each context's device, so a reset is taken to release everything. */
static word on_gpu_reset(struct call *call) { return destroy_context(call, ANY_CONTEXT); }

WATCH(cudaMallocHost, cuda_memory, on_gpu_allocate)
WATCH(cudaHostAlloc, cuda_memory, on_gpu_allocate)
WATCH(cudaFreeHost, cuda_memory, on_release)
WATCH(cudaHostRegister, cuda_registration, on_gpu_register)
WATCH(cudaHostUnregister, cuda_registration, on_release)
WATCH(cudaDeviceReset, cuda_memory, on_gpu_reset)

WATCH(cuMemAllocHost_v2, cuda_memory, on_gpu_allocate)
WATCH(cuMemHostAlloc, cuda_memory, on_gpu_allocate)
WATCH(cuMemFreeHost, cuda_memory, on_release)
WATCH(cuMemHostRegister, cuda_registration, on_gpu_register)
WATCH(cuMemHostRegister_v2, cuda_registration, on_gpu_register)
WATCH(cuMemHostUnregister, cuda_registration, on_release)
WATCH(cuCtxDestroy_v2, cuda_memory, on_cuda_destroy)
WATCH(cuDevicePrimaryCtxReset_v2, cuda_memory, on_gpu_reset)

/* A runtime that is linked statically reaches the driver only by the pointers that these give out. */
WATCH(cuGetProcAddress, cuda_memory, on_lookup)
WATCH(cuGetProcAddress_v2, cuda_memory, on_lookup)

WATCH(hipHostMalloc, hip_memory, on_gpu_allocate)
WATCH(hipHostAlloc, hip_memory, on_gpu_allocate)
WATCH(hipMallocHost, hip_memory, on_gpu_allocate)
WATCH(hipMemAllocHost, hip_memory, on_gpu_allocate)
WATCH(hipHostFree, hip_memory, on_release)
WATCH(hipFreeHost, hip_memory, on_release)
WATCH(hipFree, hip_memory, on_release_if_held) /* It is meant for device memory, but takes host memory too. */
WATCH(hipHostRegister, hip_registration, on_gpu_register)
WATCH(hipHostUnregister, hip_registration, on_release)
WATCH(hipDeviceReset, hip_memory, on_gpu_reset)
WATCH(hipGetProcAddress, hip_memory, on_lookup)
