/* Stands for the CUDA runtime, shared or static. Like the real one, it loads the driver, finds cuGetProcAddress by
 * name, asks that for itself, and gets every other function from the answer. */
#include "cases.h"
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

static void *driver_function(const char *name) {
    __typeof__(&cuGetProcAddress) look_up = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
    void *function;
    CHECK(!look_up("cuGetProcAddress", (void **)&look_up, CUDA_VERSION, 0, NULL));
    CHECK(!look_up(name, &function, CUDA_VERSION, 0, NULL));
    return function;
}

#define DRIVER(name, ...) (cudaError_t)((__typeof__(&name))driver_function(#name))(__VA_ARGS__)

cudaError_t cudaHostAlloc(void **memory, size_t nbytes, unsigned flags) { return DRIVER(cuMemHostAlloc, memory, nbytes, flags); }
cudaError_t cudaMallocHost(void **memory, size_t nbytes) { return DRIVER(cuMemHostAlloc, memory, nbytes, 0); }
cudaError_t cudaFreeHost(void *memory) { return DRIVER(cuMemFreeHost, memory); }
cudaError_t cudaHostRegister(void *memory, size_t nbytes, unsigned flags) { return DRIVER(cuMemHostRegister, memory, nbytes, flags); }
cudaError_t cudaHostUnregister(void *memory) { return DRIVER(cuMemHostUnregister, memory); }
cudaError_t cudaDeviceReset(void) { return DRIVER(cuDevicePrimaryCtxReset, 0); }
