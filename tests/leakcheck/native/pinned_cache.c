/* Stands for a framework's cache of pinned memory, which never gives any back. CuPy's reaches the runtime through
 * another module of its own. */
#include "cases.h"
#include <cuda_runtime_api.h>

void pin_through_module(void);

#ifdef THROUGH_MODULE
void pin(void) { pin_through_module(); }
#else
void pin(void) { CHECK(!cudaHostAlloc(&(void *){0}, SIZE, 0)); }
void pin_through_module(void) { CHECK(!cudaHostAlloc(&(void *){0}, SIZE, 0)); }
#endif
