"""Keeping a file descriptor in a program that may close it.

A daemon closes every descriptor and then opens its own files, which get the same numbers. A library that goes on
using its number then writes to, waits on or closes one of the program's files. So each long-lived descriptor is a
`Descriptor`, which is asked for its number before each use.

Our opening of a file is marked: its signal for asynchronous I/O is set to SIGIO. That is the signal that it would
send anyway, and it sends none unless asked to. The inode is checked too, but would not do alone, since all openings
of a device share one, as do all eventfds and epoll sets.

No check can help a program that closes our descriptor on one thread while it calls us on another.
"""

import errno
import os
from array import array
from fcntl import F_GETSIG, F_SETSIG, fcntl
from signal import SIGIO

from btl._core.errors import TransportError, from_errno

DESCRIPTOR_MARK = int(SIGIO)
_latest: dict[int, "Descriptor"] = {}  # By number. We may be the ones who were given a lost number again.


class Descriptor:
    """Takes over an open descriptor. With no argument it is closed from the start."""

    def __init__(self, number: int = -1) -> None:
        self.word = array("q", [number])  # The number, or -1, where compiled code can read it.
        self.is_lost = False  # Whether `fileno` has found that the program closed it.
        if number >= 0:
            status = os.fstat(number)
            self._inode, self._device = status.st_ino, status.st_dev
            fcntl(number, F_SETSIG, DESCRIPTOR_MARK)
            if (earlier := _latest.get(number)) and earlier.word[0] == number:
                earlier.is_lost, earlier.word[0] = True, -1
            _latest[number] = self

    def fileno(self, *, check_inode: bool = True) -> int:
        """Return the number if it is still ours, and otherwise -1.

        The inode is most of the cost. Leave it out only for a call that any other kind of file would refuse.
        """
        if (number := self.word[0]) < 0:
            return -1
        try:
            if fcntl(number, F_GETSIG) == DESCRIPTOR_MARK:
                if not check_inode:
                    return number
                status = os.fstat(number)
                if status.st_ino == self._inode and status.st_dev == self._device:
                    return number
        except OSError as error:
            if error.errno is None:  # A signal handler raised it, as one for a timeout does.
                raise
        self.is_lost, self.word[0] = self.word[0] >= 0 or self.is_lost, -1
        return -1

    def close(self) -> None:
        number, self.word[0] = self.fileno(), -1
        if number >= 0:
            os.close(number)


def lost_error(owner: str) -> TransportError:
    return from_errno(
        f"{owner} cannot be used",
        errno.EBADF,
        "Start the Runtime after closing descriptors, as when the process becomes a daemon.",
        reason="the program has closed its file descriptor",
    )
