/* Makes the window that its first argument names, and then does with it what the second says. */
#include "cases.h"
#include <mpi.h>

#define THEN(name) (!strcmp(argv[2], name))

/* A library frees its own window and the memory from an attribute, as the program's window goes. */
static void *attribute_memory;
static int free_attribute(MPI_Win window, int key, void *other, void *extra) {
    free(attribute_memory);
    return MPI_Win_free(other);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Info none = MPI_INFO_NULL;
    MPI_Win window, other;
    void *memory = NULL, *own = NULL, *unused;
    MPI_Win_allocate(64, 1, none, world, &unused, &other);
    if (THEN("returned"))
        MPI_Alloc_mem(SIZE, none, &memory);
    else
        memory = own = malloc(SIZE);

    if (IS("create")) MPI_Win_create(memory, SIZE, 1, none, world, &window); // @create
    if (IS("allocate")) MPI_Win_allocate(SIZE, 1, none, world, &memory, &window); // @allocate
    if (IS("allocate_shared")) MPI_Win_allocate_shared(SIZE, 1, none, world, &memory, &window); // @allocate_shared
#if MPI_VERSION >= 4
    if (IS("create_c")) MPI_Win_create_c(memory, SIZE, 1, none, world, &window); // @create_c
    if (IS("allocate_c")) MPI_Win_allocate_c(SIZE, 1, none, world, &memory, &window); // @allocate_c
    if (IS("allocate_shared_c")) MPI_Win_allocate_shared_c(SIZE, 1, none, world, &memory, &window); // @allocate_shared_c
#endif
    if (IS("empty")) MPI_Win_create(memory, 0, 1, none, world, &window);
    if (IS("create_dynamic")) {
        MPI_Win_create_dynamic(none, world, &window); // @create_dynamic
        MPI_Win_attach(window, memory, SIZE); // @attached
    }

    if (THEN("callback")) {
        int key;
        attribute_memory = own, own = NULL;
        MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, free_attribute, &key, NULL);
        MPI_Win_set_attr(window, key, &other);
    } else {
        MPI_Win_free(&other);
    }
    if (THEN("detached")) MPI_Win_detach(window, memory);
    if (THEN("freed") || THEN("detached")) free(own), own = NULL; // @freed
    if (THEN("returned")) MPI_Free_mem(memory); // @returned
    if (!THEN("leak")) MPI_Win_free(&window);
    MPI_Finalize(); // @closed
    if (!THEN("leak")) free(own);
}
