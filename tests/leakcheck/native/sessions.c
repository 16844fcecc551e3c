/* Memory from MPI lasts until the world and every session have ended. */
#include "cases.h"
#include <mpi.h>

int main(int argc, char **argv) {
    MPI_Session session;
    void *memory;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_RETURN, &session);
    if (!IS("alone")) MPI_Init(&argc, &argv);
    MPI_Alloc_mem(SIZE, MPI_INFO_NULL, &memory); // @made
    if (IS("outlives")) MPI_Finalize();
    if (IS("inside")) MPI_Session_finalize(&session);
    if (argc < 3) MPI_Free_mem(memory);
    if (IS("inside")) MPI_Finalize(); // @finalized
    if (!IS("inside")) MPI_Session_finalize(&session); // @ended
}
