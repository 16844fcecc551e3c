"""Compiles all the kernels into a shared library. tools/build_libraries.py runs this file, as a script:

python -P mpool/_kernels/__main__.py PAGE_BYTES PARTS_FILE OUTPUT C_COMPILER...
"""

import gc
import mmap
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def main(page_bytes: str, parts_file: str, output: str, *compiler: str) -> int:
    gc.disable()  # It would take a fifth of the time, in a process that is about to end.
    # The user's settings are for their own code. The linked whole is optimized, so the parts need not be.
    for name in [name for name in os.environ if name.startswith("NUMBA_")]:
        del os.environ[name]
    os.environ["NUMBA_OPT"] = "0"
    # The layouts read the page size when mpool is first imported, and it need not be this machine's.
    assert "mpool" not in sys.modules, "run this file as a script"
    vars(mmap)["PAGESIZE"] = int(page_bytes)
    # Not through PYTHONPATH, from which pip's build environment drops a checkout that is installed already.
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from mpool._kernels import every_kernel  # noqa: F401 (importing a kernel declares it)
    from mpool._kernels.compiler.build import build

    with tempfile.NamedTemporaryFile(suffix=".o", buffering=0) as code:
        code.write(build(Path(parts_file)))
        # Binding every function at load time keeps the loader out of the monitor's thread and of signal handlers.
        flags = ("-shared", "-pthread", "-Wl,-z,now,-z,noexecstack,--as-needed")
        hook_entry = Path(__file__).parent / "cache/hooks.S"
        return subprocess.call([*compiler, *flags, code.name, hook_entry, "-o", output])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
