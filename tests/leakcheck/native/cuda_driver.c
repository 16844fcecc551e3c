/* Stands for libcuda.so.1, with no GPU. Like the real one, it gives out pointers to functions that it does not
 * export, refuses a bad release, and frees what is left when a context ends. */
#include "cases.h"
#include <cuda.h>

static struct pinned {
    void *address;
    size_t nbytes;
    int is_block;
    CUcontext context;
} pinned[64];
static CUcontext current = (CUcontext)1;
int is_shut_down;

static CUresult pin(void *address, size_t nbytes, int is_block) {
    for (struct pinned *each = pinned; each < pinned + 64; each++)
        if (!each->address) return *each = (struct pinned){address, nbytes, is_block, current}, CUDA_SUCCESS;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult unpin(void *address, int is_block) {
    if (is_shut_down) return CUDA_ERROR_DEINITIALIZED;
    for (struct pinned *each = pinned; each < pinned + 64; each++) {
        if (each->address != address || each->is_block != is_block) continue;
        if (is_block) munmap(address, each->nbytes);
        each->address = NULL;
        return CUDA_SUCCESS;
    }
    return is_block ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

static CUresult host_alloc(void **memory, size_t nbytes, unsigned flags) { return pin(*memory = pages(nbytes), nbytes, 1); }
static CUresult free_host(void *memory) { return unpin(memory, 1); }
static CUresult host_register(void *memory, size_t nbytes, unsigned flags) { return pin(memory, nbytes, 0); }
static CUresult host_unregister(void *memory) { return unpin(memory, 0); }

static CUresult destroy(CUcontext context) {
    for (struct pinned *each = pinned; each < pinned + 64; each++)
        if (each->address && each->context == context) unpin(each->address, each->is_block);
    return CUDA_SUCCESS;
}

static CUresult reset(CUdevice device) { return destroy((CUcontext)1); }

static CUresult look_up(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
    *function = !strcmp(name, "cuGetProcAddress")          ? (void *)look_up
                : !strcmp(name, "cuMemHostAlloc")          ? (void *)host_alloc
                : !strcmp(name, "cuMemFreeHost")           ? (void *)free_host
                : !strcmp(name, "cuMemHostRegister")       ? (void *)host_register
                : !strcmp(name, "cuMemHostUnregister")     ? (void *)host_unregister
                : !strcmp(name, "cuDevicePrimaryCtxReset") ? (void *)reset
                                                           : NULL;
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemHostAlloc(void **memory, size_t nbytes, unsigned flags) { return host_alloc(memory, nbytes, flags); }
CUresult cuMemAllocHost(void **memory, size_t nbytes) { return host_alloc(memory, nbytes, 0); }
CUresult cuMemFreeHost(void *memory) { return free_host(memory); }
CUresult cuMemHostRegister(void *memory, size_t nbytes, unsigned flags) { return host_register(memory, nbytes, flags); }
CUresult cuMemHostUnregister(void *memory) { return host_unregister(memory); }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxDestroy(CUcontext context) { return destroy(context); }

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
    return look_up(name, function, version, flags, status);
}
