/* A libcuda.so.1 with no GPU behind it, which keeps books and enforces the driver's documented rules: registrations do
 * not overlap, they end by their base address, a copy fails if its host range is only partly registered, a freed device
 * address is used again, and a buffer id never is. "Device" memory is host memory. It aborts where the real driver's
 * behaviour is undefined: a call from a forked child, or a copy through a registration whose pages were unmapped.
 *
 * This file has memory and contexts. stand_in_streams.c includes it, and adds the work that is done later. */
#define _GNU_SOURCE
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GPUS = 2, MOST_RANGES = 8192, GRANULE = 2 << 20 };
enum kind { VACANT, REGISTERED, HOST_ALLOCATED, DEVICE, MAPPED, RESERVED };
static struct range {
    enum kind kind;
    size_t start, nbytes;
    unsigned long long id;
    unsigned flags;
} ranges[MOST_RANGES];
static int ranges_used;
static unsigned long long last_id;
static pid_t initialized_in;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local CUcontext contexts[8];
static _Thread_local int depth;
static __thread int relaxed; /* This thread's capture mode. */

/* What the tests read and set. */
long stand_in_pinned_limit = 1L << 40, stand_in_pinned_bytes, stand_in_is_shutting_down, stand_in_pointer_queries;
long stand_in_retained[GPUS];

static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }

#define ENTER()                                                          \
    if (!initialized_in) return CUDA_ERROR_NOT_INITIALIZED;              \
    if (initialized_in != getpid()) abort();                             \
    if (stand_in_is_shutting_down) return CUDA_ERROR_DEINITIALIZED;      \
    __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define ENTER_IN_CONTEXT() \
    ENTER();               \
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT

static struct range *touching(size_t start, size_t nbytes, enum kind first, enum kind last) {
    for (struct range *range = ranges; range < ranges + ranges_used; range++)
        if (range->kind >= first && range->kind <= last && range->start < start + nbytes && start < range->start + range->nbytes)
            return range;
    return NULL;
}

static CUresult add(enum kind kind, size_t start, size_t nbytes, unsigned flags) {
    int slot = 0;
    while (slot < ranges_used && ranges[slot].kind != VACANT) slot++;
    if (slot == MOST_RANGES) abort();
    if (slot == ranges_used) ranges_used++;
    ranges[slot] = (struct range){kind, start, nbytes, ++last_id, flags};
    return CUDA_SUCCESS;
}

static CUresult drop(size_t start, enum kind kind) {
    struct range *range = touching(start, 1, kind, kind);
    if (!range || range->start != start) return CUDA_ERROR_INVALID_VALUE;
    range->kind = VACANT;
    return CUDA_SUCCESS;
}

static int can_populate(size_t start, size_t nbytes, int advice) {
    size_t offset = start % getpagesize();
    return !madvise((void *)(start - offset), nbytes + offset, advice);
}

CUresult cuInit(unsigned flags) {
    if (initialized_in && initialized_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    initialized_in = getpid();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult status, const char **name) {
#define NAME(error) if (status == error) return *name = #error, CUDA_SUCCESS;
    NAME(CUDA_ERROR_INVALID_VALUE) NAME(CUDA_ERROR_OUT_OF_MEMORY) NAME(CUDA_ERROR_NOT_INITIALIZED) NAME(CUDA_ERROR_INVALID_DEVICE)
    return *name = NULL, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    int was_relaxed = relaxed;
    relaxed = *mode == CU_STREAM_CAPTURE_MODE_RELAXED;
    return *mode = was_relaxed ? CU_STREAM_CAPTURE_MODE_RELAXED : CU_STREAM_CAPTURE_MODE_GLOBAL, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    return *device = ordinal, ordinal < GPUS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

/* Only the first GPU can register read-only memory. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    return *value = attribute == CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED && device == 0, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER();
    stand_in_retained[device]++;
    return *context = (CUcontext)&stand_in_retained[device], CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER();
    if (stand_in_retained[device]-- == 0) abort();
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER();
    return contexts[depth++] = context, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER_IN_CONTEXT();
    return *context = contexts[--depth], CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER();
    return *context = depth ? contexts[depth - 1] : NULL, CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER_IN_CONTEXT();
    return *device = (long *)contexts[depth - 1] - stand_in_retained, CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *address, size_t nbytes, unsigned flags) {
    ENTER_IN_CONTEXT();
    size_t start = (size_t)address;
    int is_read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
    if (is_read_only && contexts[depth - 1] != (CUcontext)stand_in_retained) return CUDA_ERROR_NOT_SUPPORTED;
    if (!nbytes || touching(start, nbytes, HOST_ALLOCATED, HOST_ALLOCATED)) return CUDA_ERROR_INVALID_VALUE;
    if (touching(start, nbytes, REGISTERED, REGISTERED)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    if (stand_in_pinned_bytes + nbytes > (size_t)stand_in_pinned_limit) return CUDA_ERROR_OUT_OF_MEMORY;
    if (!can_populate(start, nbytes, is_read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE)) return CUDA_ERROR_INVALID_VALUE;
    stand_in_pinned_bytes += nbytes;
    return add(REGISTERED, start, nbytes, flags);
}

CUresult cuMemHostUnregister(void *address) {
    ENTER_IN_CONTEXT();
    struct range *range = touching((size_t)address, 1, REGISTERED, HOST_ALLOCATED);
    if (!range) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    CUresult status = drop((size_t)address, REGISTERED);
    if (!status) stand_in_pinned_bytes -= range->nbytes;
    return status;
}

CUresult cuMemHostGetFlags(unsigned *flags, void *address) {
    ENTER_IN_CONTEXT();
    struct range *range = touching((size_t)address, 1, REGISTERED, HOST_ALLOCATED);
    return range ? (*flags = range->flags, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

static size_t new_memory(size_t nbytes) {
    return (size_t)mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

CUresult cuMemHostAlloc(void **address, size_t nbytes, unsigned flags) {
    ENTER_IN_CONTEXT();
    return add(HOST_ALLOCATED, (size_t)(*address = (void *)new_memory(nbytes)), nbytes, flags);
}

CUresult cuMemFreeHost(void *address) {
    ENTER_IN_CONTEXT();
    return drop((size_t)address, HOST_ALLOCATED);
}

/* First fit, so that an address is reused at once, and small allocations share pages. */
CUresult cuMemAlloc(CUdeviceptr *address, size_t nbytes) {
    ENTER_IN_CONTEXT();
    static size_t heap;
    size_t start = heap = heap ? heap : new_memory(1L << 30);
    for (struct range *other; (other = touching(start, nbytes, DEVICE, DEVICE));) start = (other->start + other->nbytes + 511) & -512;
    return add(DEVICE, *address = start, nbytes, 0);
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER_IN_CONTEXT();
    return drop(address, DEVICE);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t nbytes, size_t alignment, CUdeviceptr at, unsigned long long flags) {
    ENTER();
    return add(RESERVED, *address = new_memory(nbytes), nbytes, 0);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t nbytes, const CUmemAllocationProp *how, unsigned long long flags) {
    ENTER();
    return *handle = ++last_id, nbytes % GRANULE ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return CUDA_SUCCESS; }

CUresult cuMemMap(CUdeviceptr address, size_t nbytes, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER();
    if (!touching(address, nbytes, RESERVED, RESERVED) || touching(address, nbytes, MAPPED, MAPPED)) return CUDA_ERROR_INVALID_VALUE;
    return add(MAPPED, address, nbytes, 0);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t nbytes) {
    ENTER();
    return drop(address, MAPPED);
}

static CUresult copy(void *target, const void *source, size_t nbytes, size_t host, size_t device) {
    ENTER_IN_CONTEXT();
    struct range *pinned = touching(host, nbytes, REGISTERED, HOST_ALLOCATED);
    if (!touching(device, nbytes, DEVICE, MAPPED)) return CUDA_ERROR_INVALID_VALUE;
    if (pinned && (pinned->start > host || pinned->start + pinned->nbytes < host + nbytes)) return CUDA_ERROR_INVALID_VALUE;
    if (pinned && (size_t)target == host && (pinned->flags & CU_MEMHOSTREGISTER_READ_ONLY)) return CUDA_ERROR_INVALID_VALUE;
    if (pinned && !can_populate(pinned->start, pinned->nbytes, MADV_POPULATE_READ)) abort();
    memcpy(target, source, nbytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t nbytes) { return copy((void *)to, from, nbytes, (size_t)from, to); }

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t nbytes) { return copy(to, (void *)from, nbytes, (size_t)to, from); }

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address) {
    ENTER();
    stand_in_pointer_queries++;
    struct range nothing = {0}, *found = touching(address, 1, REGISTERED, MAPPED), *mapping = found ? found : &nothing;
    struct range *range = mapping->kind == MAPPED ? touching(address, 1, RESERVED, RESERVED) : mapping;
    for (unsigned i = 0; i < count; i++) switch (attributes[i]) {
            case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
                *(unsigned *)values[i] = !found ? 0 : found->kind < DEVICE ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
                break;
            case CU_POINTER_ATTRIBUTE_BUFFER_ID:
            case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: *(unsigned long long *)values[i] = mapping->id; break;
            case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)values[i] = range->start; break;
            case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)values[i] = range->nbytes; break;
            case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: *(CUdeviceptr *)values[i] = mapping->start; break;
            case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: *(size_t *)values[i] = mapping->nbytes; break;
            default: return CUDA_ERROR_INVALID_VALUE;
        }
    return CUDA_SUCCESS;
}

/* cuda.h gives many of these names a suffix, such as _v2. The text is the plain name, and the address the suffixed one. */
#define FUNCTION(name) {#name, (void *)name}
static const struct {
    const char *name;
    void *address;
} functions[] = {
    FUNCTION(cuInit), FUNCTION(cuDriverGetVersion), FUNCTION(cuDeviceGet), FUNCTION(cuDeviceGetAttribute),
    FUNCTION(cuDevicePrimaryCtxRetain), FUNCTION(cuDevicePrimaryCtxRelease), FUNCTION(cuCtxPushCurrent),
    FUNCTION(cuCtxPopCurrent), FUNCTION(cuCtxGetCurrent), FUNCTION(cuCtxGetDevice), FUNCTION(cuMemHostRegister),
    FUNCTION(cuMemHostUnregister), FUNCTION(cuMemHostGetFlags), FUNCTION(cuMemHostAlloc), FUNCTION(cuMemFreeHost),
    FUNCTION(cuMemAlloc), FUNCTION(cuMemFree), FUNCTION(cuMemAddressReserve), FUNCTION(cuMemCreate), FUNCTION(cuMemRelease),
    FUNCTION(cuMemMap), FUNCTION(cuMemUnmap), FUNCTION(cuMemcpyHtoD), FUNCTION(cuMemcpyDtoH), FUNCTION(cuPointerGetAttributes),
};

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *how) {
    *address = NULL;
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (!strcmp(name, functions[i].name)) *address = functions[i].address;
    if (how) *how = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
