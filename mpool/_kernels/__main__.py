"""`python -m mpool._kernels` writes the object file of all the kernels to standard output."""

import gc
import sys

from mpool._kernels import every_kernel  # noqa: F401 (importing a kernel declares it)
from mpool._kernels.compiler.build import MissingFunctionsError, build
from mpool._native.target import LACKS_FUNCTIONS

if __name__ == "__main__":
    gc.disable()  # It would take a fifth of the time, in a process that is about to end.
    try:
        sys.stdout.buffer.write(build())
    except MissingFunctionsError as missing:
        print(missing, file=sys.stderr)
        sys.exit(LACKS_FUNCTIONS)
