"""Prints each kernel's name, and the fingerprint that decides whether a rebuild compiles it."""

from mpool._kernels import every_kernel  # noqa: F401 (importing a kernel declares it)
from mpool._kernels.compiler.fingerprints import fingerprints

for name, fingerprint in fingerprints().items():
    print(name, fingerprint.hex())
