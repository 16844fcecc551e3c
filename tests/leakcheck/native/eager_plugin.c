/* Its constructor, which runs under the loader's lock, waits for a thread that makes watched calls. */
#include "cases.h"
#include <pthread.h>

int MPI_Alloc_mem(size_t nbytes, void *info, void **memory), MPI_Free_mem(void *memory);

static void *work(void *memory) {
    CHECK(!MPI_Alloc_mem(SIZE, NULL, &memory) && !MPI_Free_mem(memory));
    return NULL;
}

__attribute__((constructor)) static void warm_up(void) {
    pthread_t thread;
    alarm(30);
    CHECK(!pthread_create(&thread, NULL, work, NULL) && !pthread_join(thread, NULL));
}

void start(void) {}
