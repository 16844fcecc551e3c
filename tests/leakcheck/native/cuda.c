/* Pins memory by the call that its first argument names, and then does with it what the second says. */
#include "cases.h"
#include <cuda.h>
#include <cuda_runtime_api.h>

#define THEN(name) (!strcmp(argv[2], name))
extern int is_shut_down;

int main(int argc, char **argv) {
    void *memory = malloc(SIZE);
    if (IS("cudaMallocHost")) CHECK(!cudaMallocHost(&memory, SIZE)); // @cudaMallocHost
    if (IS("cudaHostAlloc")) CHECK(!cudaHostAlloc(&memory, SIZE, 0)); // @cudaHostAlloc
    if (IS("cudaHostRegister")) CHECK(!cudaHostRegister(memory, SIZE, 0)); // @cudaHostRegister
    if (IS("cuMemAllocHost_v2")) CHECK(!cuMemAllocHost(&memory, SIZE)); // @cuMemAllocHost_v2
    if (IS("cuMemHostAlloc")) CHECK(!cuMemHostAlloc(&memory, SIZE, 0)); // @cuMemHostAlloc
    if (IS("cuMemHostRegister_v2")) CHECK(!cuMemHostRegister(memory, SIZE, 0)); // @cuMemHostRegister_v2

    if (THEN("other-context")) return cuCtxDestroy((CUcontext)2);
    if (THEN("destroyed")) return cuCtxDestroy((CUcontext)1); // @destroyed
    if (THEN("reset")) return cudaDeviceReset(); // @reset
    if (THEN("leak")) return 0;
    if (THEN("freed")) free(memory); // @freed
    is_shut_down = THEN("late");
    if (is_shut_down) return !cudaFreeHost(memory); // @late
    for (int round = 0; round <= THEN("twice"); round++) {
        if (IS("cudaMallocHost") || IS("cudaHostAlloc")) cudaFreeHost(memory); // @twice
        if (IS("cudaHostRegister")) cudaHostUnregister(memory);
        if (IS("cuMemAllocHost_v2") || IS("cuMemHostAlloc")) cuMemFreeHost(memory);
        if (IS("cuMemHostRegister_v2")) cuMemHostUnregister(memory);
    }
}
