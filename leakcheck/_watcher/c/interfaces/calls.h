/* The table of watched calls. Each takes at most six integer or pointer arguments.
 * To watch another pair, add an interface and two rows here, and two handlers in interfaces.c. */

/* Identifier, and name in reports. */
#define EACH_INTERFACE(X) \
    X(MPI, "MPI")         \
    X(VERBS, "verbs")     \
    X(FABRIC, "libfabric") \
    X(UCX, "UCX")         \
    X(LOCK, "mlock")      \
    X(URING, "io_uring")

/* Symbol, interface, handler. */
#define EACH_CALL(X)                                              \
    X(MPI_Alloc_mem, MPI, on_mpi_alloc)                           \
    X(PMPI_Alloc_mem, MPI, on_mpi_alloc)                          \
    X(MPI_Free_mem, MPI, on_release)                              \
    X(PMPI_Free_mem, MPI, on_release)                             \
    X(MPI_Finalize, MPI, on_mpi_finalize)                         \
    X(PMPI_Finalize, MPI, on_mpi_finalize)                        \
    X(ibv_reg_mr, VERBS, on_verbs_register)                       \
    X(ibv_reg_mr_iova, VERBS, on_verbs_register_iova)             \
    X(ibv_reg_mr_iova2, VERBS, on_verbs_register_iova)            \
    X(ibv_reg_dmabuf_mr, VERBS, on_verbs_register_dmabuf)         \
    X(ibv_rereg_mr, VERBS, on_verbs_reregister)                   \
    X(ibv_dereg_mr, VERBS, on_verbs_deregister)                   \
    X(ibv_dealloc_pd, VERBS, on_close)                            \
    X(ibv_close_device, VERBS, on_close)                          \
    X(fi_fabric, FABRIC, on_fabric)                               \
    X(ucp_mem_map, UCX, on_ucx_map)                               \
    X(ucp_mem_unmap, UCX, on_ucx_unmap)                           \
    X(ucp_cleanup, UCX, on_close)                                 \
    X(mlock, LOCK, on_lock)                                       \
    X(mlock2, LOCK, on_lock)                                      \
    X(munlock, LOCK, on_unlock)                                   \
    X(munlockall, LOCK, on_unlock_all)                            \
    X(io_uring_register_buffers, URING, on_uring_register)        \
    X(io_uring_register_buffers_tags, URING, on_uring_register_tags) \
    X(io_uring_register_buffers_sparse, URING, on_uring_register_sparse) \
    X(io_uring_register_buffers_update_tag, URING, on_uring_update) \
    X(io_uring_unregister_buffers, URING, on_uring_unregister)    \
    X(io_uring_queue_exit, URING, on_uring_exit)
