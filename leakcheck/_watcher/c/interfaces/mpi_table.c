/* Every MPI call that makes, frees, starts or completes a handle: its name, what it does, and a letter for each argument.
 *
 *   Made or freed   C communicator, G group, T datatype, A array of datatypes, O operation, I info, E error handler,
 *                   F file, M message, Q active request, P persistent request; m a message that the call receives
 *   Buffers         b buffer, B one that only the root uses; and then its n count, N counts, d displacements,
 *                   t datatype, w datatypes and p peer; r root, c the root's communicator; W window
 *   Completion      n number of requests, q their address, h one by value, f flag, i indices, o number of indices
 *
 * A dot is of no interest. A buffer gets one too where its arguments do not say that the process uses it. */
#include "interfaces/interfaces.h"

#define SYMBOL(symbol, handle, letters)                                                                            \
    EXPORT word exported_##symbol(ALL_WORDS) __asm__(#symbol);                                                     \
    static struct watched_call row_##symbol ROW_OF(watched_calls) = {#symbol, &mpi_any_handle, mpi_##handle,       \
                                                                     .signature = letters, .entry = exported_##symbol}; \
    word exported_##symbol(ALL_WORDS) {                                                                            \
        word given[] = {a, b, c, d, e, f, g, h, i, j, k, l, m};                                                    \
        return leaving_no_trace(call_mpi(given, &row_##symbol, __builtin_return_address(0), __builtin_frame_address(0))); \
    }
#define CALL(name, ...) SYMBOL(MPI_##name, __VA_ARGS__) SYMBOL(PMPI_##name, __VA_ARGS__)
#define LARGE(name, ...) CALL(name, __VA_ARGS__) CALL(name##_c, __VA_ARGS__) /* It has a large-count form too. */
#define EXTENSION(name, ...) SYMBOL(MPIX_##name, __VA_ARGS__) SYMBOL(PMPIX_##name, __VA_ARGS__)
/* A collective's persistent form takes an info object too. Open MPI 4 has that form as an extension. */
#define COLLECTIVE(active, persistent, letters) \
    LARGE(active, makes, letters "Q") LARGE(persistent, makes, letters ".P") EXTENSION(persistent, makes, letters ".P")

INTERFACE(mpi_any_handle) = {"MPI", "handle", .is_handle = true};

/* Communicators */
CALL(Comm_create, makes, "..C")
CALL(Comm_create_from_group, makes, "....C")
CALL(Comm_create_group, makes, "...C")
CALL(Comm_dup, makes, ".C")
CALL(Comm_dup_with_info, makes, "..C")
CALL(Comm_idup, makes, ".CQ")
CALL(Comm_idup_with_info, makes, "..CQ")
CALL(Comm_split, makes, "...C")
CALL(Comm_split_type, makes, "....C")
CALL(Intercomm_create, makes, ".....C")
CALL(Intercomm_create_from_groups, makes, ".......C")
CALL(Intercomm_merge, makes, "..C")
CALL(Cart_create, makes, ".....C")
CALL(Cart_sub, makes, "..C")
CALL(Graph_create, makes, ".....C")
CALL(Dist_graph_create, makes, "........C")
CALL(Dist_graph_create_adjacent, makes, ".........C")
CALL(Comm_accept, makes, "....C")
CALL(Comm_connect, makes, "....C")
CALL(Comm_join, makes, ".C")
CALL(Comm_spawn, makes, "......C.")
CALL(Comm_spawn_multiple, makes, ".......C.")
CALL(Comm_free, frees, "C")
CALL(Comm_disconnect, frees, "C")

/* Groups */
CALL(Comm_group, makes, ".G")
CALL(Comm_remote_group, makes, ".G")
CALL(File_get_group, makes, ".G")
CALL(Win_get_group, makes, ".G")
CALL(Group_from_session_pset, makes, "..G")
CALL(Group_difference, makes, "..G")
CALL(Group_intersection, makes, "..G")
CALL(Group_union, makes, "..G")
CALL(Group_incl, makes, "...G")
CALL(Group_excl, makes, "...G")
CALL(Group_range_incl, makes, "...G")
CALL(Group_range_excl, makes, "...G")
CALL(Group_free, frees, "G")

/* Datatypes. Those that MPI lends are predefined, although they do not look it. */
LARGE(Type_contiguous, makes, "..T")
LARGE(Type_vector, makes, "....T")
LARGE(Type_indexed, makes, "....T")
LARGE(Type_create_hvector, makes, "....T")
LARGE(Type_create_hindexed, makes, "....T")
LARGE(Type_create_indexed_block, makes, "....T")
LARGE(Type_create_hindexed_block, makes, "....T")
LARGE(Type_create_struct, makes, "....T")
LARGE(Type_create_subarray, makes, "......T")
LARGE(Type_create_darray, makes, ".........T")
LARGE(Type_create_resized, makes, "...T")
CALL(Type_dup, makes, ".T")
CALL(Type_hvector, makes, "....T")
CALL(Type_hindexed, makes, "....T")
CALL(Type_struct, makes, "....T")
CALL(Type_get_contents, makes, "......A")
CALL(Type_get_contents_c, makes, "........A")
CALL(File_get_view, makes, "..TT.")
CALL(Type_create_f90_integer, lends, ".T")
CALL(Type_create_f90_real, lends, "..T")
CALL(Type_create_f90_complex, lends, "..T")
CALL(Type_get_value_index, lends, "..T")
CALL(Type_free, frees, "T")

/* Operations */
LARGE(Op_create, makes, "..O")
CALL(Op_free, frees, "O")

/* Info objects */
CALL(Info_create, makes, "I")
CALL(Info_create_env, makes, "..I")
CALL(Info_dup, makes, ".I")
CALL(Comm_get_info, makes, ".I")
CALL(File_get_info, makes, ".I")
CALL(Win_get_info, makes, ".I")
CALL(Session_get_info, makes, ".I")
CALL(Session_get_pset_info, makes, "..I")
CALL(Get_hw_resource_info, makes, "I")
CALL(Abi_get_info, makes, "I")
CALL(Abi_get_fortran_info, makes, "I")
CALL(T_event_get_info, makes, "........I...")
CALL(T_event_handle_get_info, makes, ".I")
CALL(T_event_callback_get_info, makes, "..I")
CALL(T_source_get_info, makes, "........I")
CALL(Info_free, frees, "I")

/* Error handlers */
CALL(Comm_create_errhandler, makes, ".E")
CALL(File_create_errhandler, makes, ".E")
CALL(Win_create_errhandler, makes, ".E")
CALL(Session_create_errhandler, makes, ".E")
CALL(Errhandler_create, makes, ".E")
CALL(Comm_get_errhandler, makes, ".E")
CALL(File_get_errhandler, makes, ".E")
CALL(Win_get_errhandler, makes, ".E")
CALL(Session_get_errhandler, makes, ".E")
CALL(Errhandler_get, makes, ".E")
CALL(Errhandler_free, frees, "E")

/* Files */
CALL(File_open, makes, "....F")
CALL(File_close, frees, "F")
LARGE(File_iread, makes, ".bntQ")
LARGE(File_iread_all, makes, ".bntQ")
LARGE(File_iread_at, makes, "..bntQ")
LARGE(File_iread_at_all, makes, "..bntQ")
LARGE(File_iread_shared, makes, ".bntQ")
LARGE(File_iwrite, makes, ".bntQ")
LARGE(File_iwrite_all, makes, ".bntQ")
LARGE(File_iwrite_at, makes, "..bntQ")
LARGE(File_iwrite_at_all, makes, "..bntQ")
LARGE(File_iwrite_shared, makes, ".bntQ")

/* Messages */
CALL(Mprobe, makes, "...M.")
CALL(Improbe, makes, "...fM.")
LARGE(Mrecv, makes, "...m.")
LARGE(Imrecv, makes, "bntmQ")

/* Point-to-point, one-sided and generalized requests */
LARGE(Isend, makes, "bntp..Q")
LARGE(Ibsend, makes, "bntp..Q")
LARGE(Irsend, makes, "bntp..Q")
LARGE(Issend, makes, "bntp..Q")
LARGE(Irecv, makes, "bntp..Q")
LARGE(Isendrecv, makes, "bntp.bntp..Q")
LARGE(Isendrecv_replace, makes, "bntp....Q")
LARGE(Send_init, makes, "bntp..P")
LARGE(Bsend_init, makes, "bntp..P")
LARGE(Rsend_init, makes, "bntp..P")
LARGE(Ssend_init, makes, "bntp..P")
LARGE(Recv_init, makes, "bntp..P")
CALL(Psend_init, makes, "bnntp...P")
CALL(Precv_init, makes, "bnntp...P")
CALL(Buffer_iflush, makes, "Q")
CALL(Comm_iflush_buffer, makes, ".Q")
CALL(Session_iflush_buffer, makes, ".Q")
LARGE(Rput, makes, "bntp...WQ")
LARGE(Rget, makes, "bntp...WQ")
LARGE(Raccumulate, makes, "bntp....WQ")
LARGE(Rget_accumulate, makes, "...bntp....WQ")
CALL(Grequest_start, makes, "....Q")

/* Collectives */
CALL(Ibarrier, makes, ".Q")
CALL(Barrier_init, makes, "..P")
EXTENSION(Barrier_init, makes, "..P")
COLLECTIVE(Ibcast, Bcast_init, "bntr.")
COLLECTIVE(Igather, Gather_init, "bntBntrc")
COLLECTIVE(Igatherv, Gatherv_init, "bntBNdtrc")
COLLECTIVE(Iscatter, Scatter_init, "Bntbntrc")
COLLECTIVE(Iscatterv, Scatterv_init, "BNdtbntrc")
COLLECTIVE(Iallgather, Allgather_init, "bntbnt.")
COLLECTIVE(Iallgatherv, Allgatherv_init, "bntbNdt.")
COLLECTIVE(Ialltoall, Alltoall_init, "bntbnt.")
COLLECTIVE(Ialltoallv, Alltoallv_init, "bNdtbNdt.")
COLLECTIVE(Ialltoallw, Alltoallw_init, "bNdwbNdw.")
COLLECTIVE(Ireduce, Reduce_init, "bBnt.rc")
COLLECTIVE(Iallreduce, Allreduce_init, "bbnt..")
COLLECTIVE(Ireduce_scatter, Reduce_scatter_init, "b.Nt..")
COLLECTIVE(Ireduce_scatter_block, Reduce_scatter_block_init, "bbnt..")
COLLECTIVE(Iscan, Scan_init, "bbnt..")
COLLECTIVE(Iexscan, Exscan_init, "b.nt..")
COLLECTIVE(Ineighbor_allgather, Neighbor_allgather_init, "bntbnt.")
COLLECTIVE(Ineighbor_allgatherv, Neighbor_allgatherv_init, "bnt.....")
COLLECTIVE(Ineighbor_alltoall, Neighbor_alltoall_init, "bntbnt.")
COLLECTIVE(Ineighbor_alltoallv, Neighbor_alltoallv_init, ".........")
COLLECTIVE(Ineighbor_alltoallw, Neighbor_alltoallw_init, ".........")

/* Starting and completing */
CALL(Start, starts, "q")
CALL(Startall, starts, "nq")
CALL(Wait, completes, "q.")
CALL(Waitall, completes, "nq.")
CALL(Waitany, completes, "nqi.")
CALL(Waitsome, completes, "nqoi.")
CALL(Test, completes, "qf.")
CALL(Testall, completes, "nqf.")
CALL(Testany, completes, "nqif.")
CALL(Testsome, completes, "nqoi.")
CALL(Request_get_status, inspects, "hf.")
CALL(Request_get_status_all, inspects, "nqf.")
CALL(Request_get_status_any, inspects, "nq.f.")
CALL(Request_get_status_some, inspects, "nq...")
CALL(Request_free, frees, "Q")
CALL(Win_flush, flushes, ".W")
CALL(Win_flush_all, flushes, "W")
CALL(Win_flush_local, flushes, ".W")
CALL(Win_flush_local_all, flushes, "W")
CALL(Win_unlock, flushes, ".W")
CALL(Win_unlock_all, flushes, "W")

/* Extensions. A handle from one that we missed would seem to be freed twice, if it had the value of an earlier handle. */
EXTENSION(Comm_shrink, makes, ".C")
EXTENSION(Comm_iagree, makes, "..Q")
EXTENSION(Comm_get_failed, makes, ".G")
EXTENSION(Comm_failure_get_acked, makes, ".G")
EXTENSION(Stream_comm_create, makes, "..C")
EXTENSION(Stream_comm_create_multiplex, makes, "...C")
EXTENSION(Threadcomm_init, makes, "..C")
EXTENSION(Threadcomm_free, frees, "C")
EXTENSION(Stream_isend, makes, "bntp....Q")
EXTENSION(Stream_isend_c, makes, "bntp....Q")
EXTENSION(Stream_irecv, makes, "bntp....Q")
EXTENSION(Stream_irecv_c, makes, "bntp....Q")
EXTENSION(Isend_enqueue, makes, "......Q")
EXTENSION(Isend_enqueue_c, makes, "......Q")
EXTENSION(Irecv_enqueue, makes, "......Q")
EXTENSION(Irecv_enqueue_c, makes, "......Q")
EXTENSION(Wait_enqueue, completes, "q.")
EXTENSION(Waitall_enqueue, completes, "nq.")
EXTENSION(Request_is_complete, inspects, "h")
EXTENSION(Grequest_start, makes, "......Q")
EXTENSION(Grequest_class_allocate, makes, "..Q")

/* Fortran's bindings make operations and error handlers through these. */
EXTENSION(Op_create_x, makes, "....O")
EXTENSION(Comm_create_errhandler_x, makes, "...E")
EXTENSION(File_create_errhandler_x, makes, "...E")
EXTENSION(Win_create_errhandler_x, makes, "...E")
EXTENSION(Session_create_errhandler_x, makes, "...E")
SYMBOL(ompi_errhandler_create, returns_error_handler, "...")
