"""Makes each kind of window with mpi4py, and frees them unless it is told to leak."""

import sys

from mpi4py import MPI

memory, attached = bytearray(4096), bytearray(4096)
windows = [
    MPI.Win.Create(memory, comm=MPI.COMM_WORLD),  # @create
    MPI.Win.Allocate(4096, comm=MPI.COMM_WORLD),  # @allocate
    MPI.Win.Allocate_shared(4096, comm=MPI.COMM_WORLD),  # @allocate_shared
    MPI.Win.Create_dynamic(comm=MPI.COMM_WORLD),  # @create_dynamic
]
windows[-1].Attach(attached)
if sys.argv[1] != "leak":
    windows[-1].Detach(attached)
    for window in windows:
        window.Free()
