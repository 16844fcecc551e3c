/* As a library, HIP with no GPU. As a program, it pins by the call that its first argument names. */
#include "cases.h"
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#ifdef LIBRARY
int is_shut_down;
hipError_t hipHostMalloc(void **memory, size_t nbytes, unsigned flags) { return *memory = pages(nbytes), hipSuccess; }
hipError_t hipHostAlloc(void **memory, size_t nbytes, unsigned flags) { return hipHostMalloc(memory, nbytes, flags); }
hipError_t hipFree(void *memory) { return munmap(memory, SIZE) ? hipErrorInvalidValue : hipSuccess; }
hipError_t hipHostFree(void *memory) { return is_shut_down ? hipErrorDeinitialized : hipFree(memory); }
hipError_t hipHostRegister(void *memory, size_t nbytes, unsigned flags) { return hipSuccess; }
hipError_t hipHostUnregister(void *memory) { return hipSuccess; }
#else
int main(int argc, char **argv) {
    void *memory = malloc(SIZE);
    if (IS("hipHostMalloc")) CHECK(!hipHostMalloc(&memory, SIZE, 0)); // @hipHostMalloc
    if (IS("hipHostAlloc")) CHECK(!hipHostAlloc(&memory, SIZE, 0)); // @hipHostAlloc
    if (IS("hipHostRegister")) CHECK(!hipHostRegister(memory, SIZE, 0)); // @hipHostRegister
    CHECK(hipFree((void *)1)); /* A bad device pointer is not the watcher's business. */
    if (!strcmp(argv[2], "leak")) return 0;
    extern int is_shut_down;
    if ((is_shut_down = !strcmp(argv[2], "late"))) return !hipHostFree(memory); // @released
    return IS("hipHostRegister") ? hipHostUnregister(memory) : IS("hipHostAlloc") ? hipFree(memory) : hipHostFree(memory);
}
#endif
