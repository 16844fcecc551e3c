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
    r"cuda|hsa-runtime64|hsakmt|[nr]ccl|nvshmem\w*|cublas(Lt)?|cudnn\w*|cufft|cufile|cupti|cusolver|cusparse"
    r"|rocblas|hipblaslt|MIOpen|(torch|c10)_(cuda|hip)"
)
# A wheel adds a hash to the names of the libraries that it bundles.
_KEEPS_ITS_OWN = re.compile(rf"(lib({_MPI}|{_FABRICS}|{_GPUS})|mca_\w+)(-[0-9a-f]{{8}})*\.so(\.\d+)*")
# CuPy's pool pins through the same module that its users can call, so it is looked for in the whole stack.
_CUPY_POOL = re.compile(r"/cupy/cuda/pinned_memory\.[^/]*so$")
# These lock one pool for secrets, which lasts as long as the process.
_LOCKS_A_POOL = re.compile(r"lib(gcrypt|crypto)[-.]")
_CUDA_RUNTIME = re.compile(r"libcudart[-.]")
_FOREIGN_CALL_GLUE = re.compile(r"libffi[-.]|_ctypes\.|_cffi_backend\.")


def is_a_librarys_own(callers: Sequence[str]) -> bool:
    """Whether a call from these libraries, innermost first, is for a library's caches, bounce buffers or queues."""
    names = (name for name in map(os.path.basename, callers) if not _CUDA_RUNTIME.match(name))
    return bool(_KEEPS_ITS_OWN.fullmatch(next(names, ""))) or any(map(_CUPY_POOL.search, callers))


def is_a_pool_for_secrets(callers: Sequence[str]) -> bool:
    return any(_LOCKS_A_POOL.match(os.path.basename(path)) for path in callers[:1])


def is_foreign_call_glue(path: str) -> bool:
    return bool(_FOREIGN_CALL_GLUE.match(os.path.basename(path)))
