! Makes one MPI handle of each kind. Given "correct", it frees them. Given "wrong", it also misuses two requests.
#ifdef TYPED
#define HANDLE(kind) type(kind)
#else
#define HANDLE(kind) integer
#endif
subroutine unused()
end subroutine

program handles
  use BINDINGS
  HANDLE(MPI_Comm) :: communicator
  HANDLE(MPI_Group) :: world, group
  HANDLE(MPI_Datatype) :: types(3)
  HANDLE(MPI_Op) :: operation
  HANDLE(MPI_Info) :: info
  HANDLE(MPI_Errhandler) :: handler
  HANDLE(MPI_File) :: file
  HANDLE(MPI_Message) :: message
  HANDLE(MPI_Request) :: request, pending
#ifdef TYPED
  procedure(MPI_User_function), pointer :: combine
  procedure(MPI_Comm_errhandler_function), pointer :: ignore
#else
  procedure(), pointer :: combine, ignore
#endif
  external :: unused
  integer :: status, value(1), index, rank
  integer, allocatable :: buffer(:)
  character(4096) :: case, path
  call get_command_argument(0, path)
  call get_command_argument(1, case)
  block
    use iso_c_binding
    call c_f_procpointer(c_funloc(unused), combine)
    call c_f_procpointer(c_funloc(unused), ignore)
  end block
  call MPI_Init(status)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
  if (status == 0) call MPI_Comm_dup(MPI_COMM_WORLD, communicator, status) ! @communicator
  call MPI_Comm_group(MPI_COMM_WORLD, world, status)
  call MPI_Group_incl(world, 1, [0], group, status) ! @group
  call MPI_Group_free(world, status)
  do index = 1, 3
    call MPI_Type_contiguous(4, MPI_INTEGER, types(index), status) ! @datatype
  end do
  call MPI_Op_create(combine, .true., operation, status) ! @operation
  ! Without the conditions, gfortran 12 gives these calls the line of the program's end.
  if (status == 0) call MPI_Info_create(info, status) ! @info
  if (status == 0) call MPI_Comm_create_errhandler(ignore, handler, status) ! @error
  call MPI_File_open(MPI_COMM_SELF, path, MPI_MODE_RDONLY, MPI_INFO_NULL, file, status) ! @file
  call MPI_Recv_init(value, 1, MPI_INTEGER, 0, 1, MPI_COMM_SELF, request, status) ! @request
  call MPI_Isend(value, 1, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, pending, status)
  call MPI_Request_free(pending, status)
  call MPI_Mprobe(1 - rank, 0, MPI_COMM_WORLD, message, MPI_STATUS_IGNORE, status) ! @message
  allocate(buffer(16))
  call MPI_Irecv(buffer, 1, MPI_INTEGER, 0, 2, MPI_COMM_SELF, pending, status)
  if (case == 'wrong') deallocate(buffer) ! @freed
  call MPI_Cancel(pending, status)
  call MPI_Wait(pending, MPI_STATUS_IGNORE, status)
  call MPI_Isend(value, 1, MPI_INTEGER, MPI_PROC_NULL, 0, MPI_COMM_SELF, pending, status) ! @forgotten
  if (case /= 'wrong') call MPI_Wait(pending, MPI_STATUS_IGNORE, status)
  if (case /= 'leak') then
    call MPI_Mrecv(value, 1, MPI_INTEGER, message, MPI_STATUS_IGNORE, status)
    call MPI_Request_free(request, status)
    call MPI_File_close(file, status)
    call MPI_Errhandler_free(handler, status)
    call MPI_Info_free(info, status)
    call MPI_Op_free(operation, status)
    do index = 1, 3
      call MPI_Type_free(types(index), status)
    end do
    call MPI_Group_free(group, status)
    call MPI_Comm_free(communicator, status)
  end if
  call MPI_Finalize(status)
end program
