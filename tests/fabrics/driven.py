"""A Python process that a test drives, statement by statement, with a time limit on each.

A fabric's library can crash or hang, and leaves signal handlers behind, so none is loaded into pytest itself.
"""

import ast
import contextlib
import os
import select
import signal
import subprocess
import sys
import textwrap
import traceback

LOOPBACK = {
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}

PRELUDE = """
import ctypes, errno, gc, mmap, os, random, signal, threading, time, weakref, zlib
import btl, mpool

KiB, MiB = 1 << 10, 1 << 20
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]

def fresh(nbytes, seed=None):
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if seed is not None:
        memory[:] = random.Random(seed).randbytes(nbytes)
    return memory

def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))

def remap(memory, seed=None):
    "New pages at the same address."
    address, flags = address_of(memory), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10
    assert libc.mmap(address, len(memory), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == address
    if seed is not None:
        memory[:] = random.Random(seed).randbytes(len(memory))

def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)

def helpers():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("btl")]
"""


class Raised(Exception):
    def __init__(self, kind, status, text):
        super().__init__(text)
        self.kind, self.status = kind, status


class Driven:
    """Calling it runs statements there, and gives the last one's value. Keywords become its variables."""

    def __init__(self, *prefix, env=None):
        answers, far_end = os.pipe()
        self._answers = os.fdopen(answers)
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-X", "faulthandler", __file__, str(far_end)],
            stdin=subprocess.PIPE,
            text=True,
            pass_fds=[far_end],
            env={**os.environ, **LOOPBACK, "OPENBLAS_NUM_THREADS": "1", **(env or {})},
        )
        os.close(far_end)
        self.pid = self.process.pid

    def start(self, source, **variables):
        print(repr((textwrap.dedent(source), variables)), file=self.process.stdin, flush=True)

    def finish(self, timeout=120):
        assert select.select([self._answers], [], [], timeout)[0], "the process hangs"
        line = self._answers.readline()
        assert line, f"the process died with status {self.process.wait()}"
        succeeded, value = ast.literal_eval(line)
        if not succeeded:
            raise Raised(*value)
        return value

    def __call__(self, source, **variables):
        self.start(source, **variables)
        return self.finish()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        for name in os.listdir("/dev/shm"):
            if name.startswith(f"{self.pid}:"):  # The shm provider's files.
                os.unlink(f"/dev/shm/{name}")

    def exit(self):
        self.process.stdin.close()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if self.process.returncode is None and not failure:
                self.resume()
                assert self.exit() == 0
        finally:
            self.kill()
            self._answers.close()
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()


def serve(answers):
    scope = {}
    exec(PRELUDE, scope)
    for line in sys.stdin:
        source, variables = ast.literal_eval(line)
        scope.update(variables)
        statements = ast.parse(source)
        last = statements.body.pop().value if isinstance(statements.body[-1], ast.Expr) else None
        try:
            exec(compile(statements, "<test>", "exec"), scope)
            answer = repr((True, last and eval(compile(ast.Expression(last), "<test>", "eval"), scope)))
        except BaseException as error:
            text = "".join(traceback.format_exception(error))
            answer = repr((False, (type(error).__name__, getattr(error, "status", None), text)))
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    with open(int(sys.argv[1]), "w") as pipe:
        serve(pipe)
