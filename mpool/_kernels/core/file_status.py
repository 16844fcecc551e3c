"""Asking Linux about an open file."""

import ctypes
from typing import Annotated, Any

from leakcheck._spi import I32, I64, Struct, c_struct
from mpool._kernels.compiler.decorators import kernel
from mpool._kernels.compiler.intrinsics import address_of
from mpool._kernels.core import externals as c

AT_EMPTY_PATH, AT_STATX_DONT_SYNC, STATX_CTIME, STATX_INO = 0x1000, 0x4000, 0x80, 0x100


@c_struct
class FileStatus(Struct):
    """struct statx, and an empty path to ask with."""

    before_inode: Annotated[Any, ctypes.c_int64 * 4]
    inode: I64
    before_change: Annotated[Any, ctypes.c_int64 * 7]
    change_seconds: I64
    change_nanoseconds: I32
    before_device: Annotated[Any, ctypes.c_int32 * 7]
    device: I64
    after_device: Annotated[Any, ctypes.c_int64 * 14]
    empty_path: I64


@kernel
def identify(fd: int, status: FileStatus) -> bool:
    """It asks no file server. This machine's pages change only once it has heard from the server anyway."""
    flags, wanted = AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO | STATX_CTIME
    return c.statx(fd, status.address_of_empty_path, flags, wanted, address_of(status)) == 0
