"""Child processes for btl's tests: whole programs, and one that a test drives statement by statement.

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

from support import TESTS, run

PROGRAMS = TESTS / "btl/programs"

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


def run_program(name, *arguments, **options):
    return run([sys.executable, PROGRAMS / f"{name}.py", *arguments], **options)


class Raised(Exception):
    def __init__(self, kind, status, text):
        super().__init__(text)
        self.kind, self.status = kind, status


class Driven:
    """Calling it runs statements there, and gives the last one's value. Keywords become its variables.

    The statements can use the names in btl/programs/fabric_steps.py, which is where a long step belongs.
    """

    def __init__(self, *prefix, env=None):
        answers, far_end = os.pipe()
        self._answers = os.fdopen(answers)
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-X", "faulthandler", PROGRAMS / "driven_process.py", str(far_end)],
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
