! Leaks a block and a window if it is given an argument. BINDINGS is mpi or mpi_f08.
program windows
  use BINDINGS
  use iso_c_binding
  integer :: status
  integer(kind=MPI_ADDRESS_KIND) :: nbytes = 16384
  type(c_ptr) :: memory, base
  character, pointer :: bytes(:)
#ifdef TYPED
  type(MPI_Win) :: window
#else
  integer :: window
#endif
  call MPI_Init(status)
  call MPI_Alloc_mem(nbytes, MPI_INFO_NULL, memory, status) ! @block
  call MPI_Win_allocate(nbytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, base, window, status) ! @window
  if (command_argument_count() == 0) then
    call MPI_Win_free(window, status)
    call c_f_pointer(memory, bytes, [nbytes])
    call MPI_Free_mem(bytes, status)
  end if
  call MPI_Finalize(status)
end program
