/* Stands for an MPI library that keeps registrations, and whose error handler does not return. */
#include "cases.h"
#include <setjmp.h>

jmp_buf on_error;

int MPI_Alloc_mem(size_t nbytes, void *info, void **memory) {
    if (!nbytes) longjmp(on_error, 1);
    if (info) return *memory = pages(2 * nbytes) + 64, 0; /* From a pool, with no size in front of it. */
    return mlock(*memory = pages(nbytes), nbytes);
}

int MPI_Free_mem(void *memory) { return munlock(memory, SIZE) || munmap(memory, SIZE); }

void send_from(void *memory) { CHECK(!mlock(memory, SIZE)); }
