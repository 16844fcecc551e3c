#include "cases.h"
#include <setjmp.h>

extern jmp_buf on_error;
int MPI_Alloc_mem(size_t nbytes, void *info, void **memory), MPI_Free_mem(void *memory);
void send_from(void *memory);

int main(int argc, char **argv) {
    void *memory;
    if (IS("pooled") && !MPI_Alloc_mem(SIZE, argv, &memory)) free(memory);
    if (!setjmp(on_error)) MPI_Alloc_mem(0, NULL, &memory);
    CHECK(!MPI_Alloc_mem(SIZE, NULL, &memory)); // @made
    if (!IS("leak")) CHECK(!MPI_Free_mem(memory));
    send_from(memory = malloc(SIZE));
    free(memory);
}
