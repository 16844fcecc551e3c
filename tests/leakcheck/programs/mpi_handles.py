"""Makes one MPI handle of each kind. Given "correct", it frees them. Given "wrong", it also misuses two requests."""

import sys

from mpi4py import MPI

case, alone, value = sys.argv[1], MPI.COMM_SELF, bytearray(4)
world = MPI.COMM_WORLD.Get_group()
made = [
    MPI.COMM_WORLD.Dup(),  # @communicator
    world.Incl([0]),  # @group
    *[MPI.INT.Create_contiguous(4) for _ in range(3)],  # @datatype
    MPI.Op.Create(print),  # @operation
    MPI.Info.Create(),  # @info
    MPI.Comm.Create_errhandler(print),  # @error
    MPI.File.Open(alone, __file__),  # @file
    alone.Recv_init(value, 0, 1),  # @request
]
world.Free()
alone.Isend(value, 0).Free()
message = alone.Mprobe(0)  # @message
assert MPI.COMM_WORLD.allreduce(1) == alone.sendrecv(MPI.COMM_WORLD.size, 0, 5, recvtag=5)

buffer = bytearray(1 << 16)
pending = alone.Irecv(MPI.buffer.fromaddress(MPI.Get_address(buffer), 4), 0, 2)
if case == "wrong":
    del buffer  # @freed
pending.Cancel()
pending.Wait()
pending = alone.isend("text", MPI.PROC_NULL)  # @forgotten
if case != "wrong":
    pending.wait()
if case != "leak":
    message.Recv(bytearray(4))
    for handle in made:
        handle.free()
