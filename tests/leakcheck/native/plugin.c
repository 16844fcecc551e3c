#include "cases.h"

int MPI_Alloc_mem(size_t nbytes, void *info, void **memory), MPI_Free_mem(void *memory);
static void *buffer;
#ifdef LARGER
char padding[SIZE];
#endif

void start(void) {
#ifdef WITH_MPI
    CHECK(!MPI_Alloc_mem(SIZE, NULL, &buffer));
#else
    CHECK(!mlock(buffer = pages(SIZE), SIZE)); // @made
#endif
}

__attribute__((destructor)) static void stop(void) {
#ifdef WITH_MPI
    CHECK(!MPI_Free_mem(buffer));
#else
    if (getenv("TIDY") && buffer) munlock(buffer, SIZE);
#endif
}
