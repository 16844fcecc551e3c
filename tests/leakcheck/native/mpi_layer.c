/* As a library, this is a profiling layer that also keeps a communicator for itself, as PETSc does. */
#include <mpi.h>

#define PASS_ON(name, parameters, arguments) \
    int MPI_##name parameters {              \
        volatile int status = PMPI_##name arguments; \
        return status;                       \
    }
PASS_ON(Comm_group, (MPI_Comm communicator, MPI_Group *group), (communicator, group))
PASS_ON(Group_free, (MPI_Group *group), (group))
PASS_ON(Type_contiguous, (int count, MPI_Datatype old, MPI_Datatype *made), (count, old, made))
PASS_ON(Type_free, (MPI_Datatype *type), (type))
PASS_ON(Request_free, (MPI_Request *request), (request))

int MPI_Init(int *argc, char ***argv) {
    static MPI_Comm own;
    int status = PMPI_Init(argc, argv);
    MPI_Comm_dup(MPI_COMM_WORLD, &own);
    return status;
}
