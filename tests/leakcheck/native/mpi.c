#include "cases.h"
#include <mpi.h>

static int free_attribute(MPI_Comm communicator, int key, void *memory, void *extra) { return MPI_Free_mem(memory); }

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    void *memory;
    int key;
    MPI_Alloc_mem(SIZE, MPI_INFO_NULL, &memory); // @made
    if (IS("unknown")) MPI_Free_mem(malloc(8)); // @unknown
    if (IS("freed")) {
        free(memory); // @freed
    } else if (IS("callback")) {
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_attribute, &key, NULL);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, memory);
    } else if (!IS("leak")) {
        MPI_Free_mem(memory); // @released
    }
    if (IS("twice")) MPI_Free_mem(memory); // @twice
    MPI_Finalize(); // @closed
}
