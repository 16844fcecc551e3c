/* As much of a CUDA driver as UCX needs to find one GPU, pin host memory, and copy. "Device" memory is one mapping.
 * The test gives every other function that UCX imports a body that says "not supported". */
#include <cuda.h>
#include <stdint.h>
#include <string.h>

#define MAX_PINS 256
#define GPU_BYTES (1 << 22)

int pin_calls;
char gpu_memory[GPU_BYTES] __attribute__((aligned(4096)));
static struct { uintptr_t start, end; } pins[MAX_PINS];
static __thread CUcontext stack[8];
static __thread int depth;

static int is_on_gpu(uintptr_t address) { return address - (uintptr_t)gpu_memory < GPU_BYTES; }

static int pin_over(uintptr_t start, size_t nbytes) {
    for (int pin = 0; pin < MAX_PINS; pin++)
        if (pins[pin].start < start + nbytes && start < pins[pin].end) return pin;
    return -1;
}

CUresult cuMemHostRegister(void *address, size_t nbytes, unsigned flags) {
    pin_calls++;
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (pin_over((uintptr_t)address, nbytes) >= 0) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    for (int pin = 0; pin < MAX_PINS; pin++)
        if (!pins[pin].end) {
            pins[pin].start = (uintptr_t)address, pins[pin].end = (uintptr_t)address + nbytes;
            return CUDA_SUCCESS;
        }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemHostUnregister(void *address) {
    int pin = pin_over((uintptr_t)address, 1);
    if (pin < 0) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    pins[pin].start = pins[pin].end = 0;
    return CUDA_SUCCESS;
}

/* Like the real driver, it refuses a range that is only partly pinned. */
static int is_partly_pinned(uintptr_t start, size_t nbytes) {
    int pin = pin_over(start, nbytes);
    return pin >= 0 && (start < pins[pin].start || pins[pin].end < start + nbytes);
}

int gpu_copies;
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t nbytes, CUstream stream) {
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (is_partly_pinned(to, nbytes) || is_partly_pinned(from, nbytes)) return CUDA_ERROR_INVALID_VALUE;
    memcpy((void *)to, (void *)from, nbytes);
    gpu_copies++;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values, CUdeviceptr address) {
    for (unsigned i = 0; i < count; i++)
        if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(int *)values[i] = is_on_gpu(address) ? CU_MEMORYTYPE_DEVICE : pin_over(address, 1) >= 0 ? CU_MEMORYTYPE_HOST : 0;
        else if (names[i] == CU_POINTER_ATTRIBUTE_CONTEXT)
            *(CUcontext *)values[i] = is_on_gpu(address) ? (CUcontext)1 : NULL;
        else if (names[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED || names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)values[i] = 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr address) {
    if (!is_on_gpu(address) && pin_over(address, 1) < 0) return CUDA_ERROR_INVALID_VALUE;
    return cuPointerGetAttributes(1, &name, &value, address);
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *nbytes, CUdeviceptr address) {
    *base = (CUdeviceptr)gpu_memory, *nbytes = GPU_BYTES;
    return is_on_gpu(address) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (context) *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return context ? stack[depth++] = context, CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = depth ? stack[depth - 1] : NULL, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { return *id = 1, CUDA_SUCCESS; }
CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "an error of the stand-in", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int room, CUdevice device) { return strcpy(name, "stand-in"), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) { return *value = 0, CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *nbytes, CUdevice device) { return *nbytes = GPU_BYTES, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) { return *flags = 0, *is_active = 1, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)1, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }
CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address) { return CUDA_SUCCESS; }

/* Copies end at once, so streams and events have nothing to keep. */
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return *stream = (CUstream)16, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream stream) { return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent *event, unsigned flags) { return *event = (CUevent)16, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent event) { return CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return CUDA_SUCCESS; }
