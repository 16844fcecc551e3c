/* An MPI job with an old leak in every rank. */
#include <mpi.h>

int main(int count, char **words) {
    void *buffer;
    MPI_Init(&count, &words);
    for (int round = 0; round < 1; round++)
        MPI_Alloc_mem(4096, MPI_INFO_NULL, &buffer);
    return MPI_Finalize();
}
