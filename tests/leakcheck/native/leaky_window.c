/* Each rank leaks a window: a dynamic one, or one of as many pages as its first argument says. */
#include "cases.h"
#include <mpi.h>

int main(int argc, char **argv) {
    void *memory;
    MPI_Win window;
    MPI_Init(&argc, &argv);
    if (IS("dynamic"))
        MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    else
        MPI_Win_allocate(4096 * atoi(argv[1]), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
    return MPI_Finalize();
}
