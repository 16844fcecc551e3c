/* Pins host memory through the statically linked runtime, and frees it unless its argument is "leaks". */
#include <cstring>
#include <cuda_runtime.h>

int main(int, char **arguments) {
    void *staging;
    if (cudaMallocHost(&staging, 1 << 20) != cudaSuccess) return 1;
    return strcmp(arguments[1], "leaks") ? cudaFreeHost(staging) : 0;
}
