"""A warm start beside importing numpy, and a first start, which compiles."""

import os
import subprocess
import sys
import tempfile

from measuring import best_of, row, timed

ONE_HIT = """
import numpy, mpool
with mpool.Runtime() as runtime:
    array = numpy.ones(1 << 16)
    for _ in range(2):
        runtime.pool().register(array).release()
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # Both sides get bytecode, as they would from pip, whatever the environment says.
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": scratch}

        def python(source, **more):
            command = [sys.executable, "-c", source]
            return timed(
                lambda: subprocess.run(command, env={**environment, **more}, check=True, capture_output=True),
                1e6,
            )

        row(
            "Warm start, one hit, exit: import numpy",
            *best_of(python(ONE_HIT), python("import numpy")),
            "ms",
            at_most=3,
        )
        python("import numba.cpython.builtins, mpool._kernels.every_kernel, mpool._kernels.compiler.build")()
        row(
            "First start, compiling: 20 s",
            python(ONE_HIT, MPOOL_CACHE_DIR=scratch)() / 1000,
            20,
            "s",
            at_most=1,
        )
