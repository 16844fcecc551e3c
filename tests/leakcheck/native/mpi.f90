program leak
  use mpi
  integer :: status
  integer(kind=MPI_ADDRESS_KIND) :: nbytes = 16384, memory
  call MPI_Init(status)
  call MPI_Alloc_mem(nbytes, MPI_INFO_NULL, memory, status) ! @made
  call MPI_Finalize(status)
end program
