"""What the judge knows of libraries, by their file names."""

import os
import re
from collections.abc import Sequence

# Cray names its MPI after the compiler. MPI's bindings for other languages (libmpi_mpifh, libmpifort, mpi4py) are
# not here, since they call on the program's behalf.
_COMPILERS = "cray|crayclang|gnu|intel|nvidia|pgi|aocc|amd|allinea|arm"
_MPI = rf"(mpi|mpich)(_(abi|ibm|gtl_\w+|({_COMPILERS})(_\d+)?))?|open[-_](mpi|pal|rte)|prrte|pmix|mca_\w+|oshmem|hcoll"
_FABRICS = r"ucc(_\w+)?|uc[mpst](_\w+)?|fabric|\w+-fi|psm2|psm_infinipath|rdmacm|ibverbs"
# The CUDA runtime is not here, since it too calls on the program's behalf. Nor is libtorch_python, through which
# torch.cuda.cudart() calls.
_GPUS = (
    r"cuda|hsa-runtime64|hsakmt|cublas(Lt)?|cudnn\w*|cufft|cupti|cusolver|cusparse|rocblas|hipblaslt|MIOpen"
    r"|(torch|c10)_(cuda|hip)\w*"
)
# These never call back into the program, so whatever they call is their own plug-in, whatever its name. A plug-in's
# own threads have no frame of its host, but the usual ones are named after it, as libnccl-net-ofi is.
_HOSTS = r"[nr]ccl(-[\w-]+)?|nvshmem\w*|cufile\w*|sharp(_coll)?"
# A wheel adds a hash to the names of the libraries that it bundles.
_SUFFIX = r"(-[0-9a-f]{8})*\.so(\.\d+)*"
_KEEPS_ITS_OWN = re.compile(rf"(lib({_MPI}|{_FABRICS}|{_GPUS})|mca_\w+){_SUFFIX}")
_HOSTS_PLUG_INS = re.compile(rf"(lib({_HOSTS})|nvshmem_(transport|bootstrap)_\w+){_SUFFIX}")
# The folders in which torch and NVIDIA's wheels keep their libraries.
_COMES_WITH_TORCH = re.compile(
    r"(/torch/lib|-packages/nvidia/\w+/lib)/(?!libtorch_python\b|libcudart\b)[^/]+$"
)
# CuPy's pool pins through the same module that its users can call, so it is looked for in the whole stack.
_CUPY_POOL = re.compile(r"/cupy/cuda/pinned_memory\.[^/]*so$")
# These lock one pool for secrets, which lasts as long as the process.
_LOCKS_A_POOL = re.compile(r"lib(gcrypt|crypto)[-.]")
# These duplicate communicators and build datatypes for themselves, and many keep them to the end.
_USES_MPI = re.compile(
    r"lib(cray)?(petsc|slepc|hdf5|p?netcdf|adios2?|cgns|HYPRE|[sdcz]?mumps|superlu_dist|strumpack|scalapack|blacs|elpa"
    r"|mkl_blacs|parmetis|ptscotch|(trilinos_\w*)?zoltan2?|p4est|sc|fftw3[flq]?_mpi|sundials|darshan|scorep|caf)([-_.].*)?\.so.*"
)
_MPI_BINDINGS = re.compile(r"libmpi(ch)?_?(mpifh|usempi|fort|f90|cxx)")
_CUDA_RUNTIME = re.compile(r"libcudart[-.]")
_FOREIGN_CALL_GLUE = re.compile(r"libffi[-.]|_ctypes\.|_cffi_backend\.")


def keeps_its_own(path: str) -> bool:
    name = os.path.basename(path)
    return bool(
        _KEEPS_ITS_OWN.fullmatch(name) or _HOSTS_PLUG_INS.fullmatch(name) or _COMES_WITH_TORCH.search(path)
    )


def is_a_librarys_own(callers: Sequence[str]) -> bool:
    """Whether a call from these libraries, innermost first, is for a library's caches, bounce buffers or queues."""
    direct = next((path for path in callers if not _CUDA_RUNTIME.match(os.path.basename(path))), "")
    return keeps_its_own(direct) or any(
        _CUPY_POOL.search(path) or _HOSTS_PLUG_INS.fullmatch(os.path.basename(path)) for path in callers
    )


def keeps_its_own_handles(callers: Sequence[str]) -> bool:
    names = (os.path.basename(path) for path in callers)
    return bool(_USES_MPI.fullmatch(next((name for name in names if not _MPI_BINDINGS.match(name)), "")))


def is_a_pool_for_secrets(callers: Sequence[str]) -> bool:
    return any(_LOCKS_A_POOL.match(os.path.basename(path)) for path in callers[:1])


def is_foreign_call_glue(path: str) -> bool:
    return bool(_FOREIGN_CALL_GLUE.match(os.path.basename(path)))
