"""Programs that others wrote run unchanged, and with no report."""

import sys

import pytest
from watched import LOOPBACK, MPICH, Watched

from support import need_program, run

# Both ends are under one gate, in a network of their own, since these servers listen on every address.
PAIR = """
    ip link set lo up
    {server} > /dev/null & server=$!
    until ss -Hltn | grep -q :4711; do kill -0 $server || exit 1; sleep 0.05; done
    {client} && wait $server
"""


def pair(server, client):
    for program in (server.split()[0], "ip", "ss"):
        need_program(program)
    isolated = [need_program("unshare"), "--map-root-user", "--net"]
    if refusal := run([*isolated, "true"]).stderr:
        pytest.skip(f"no network namespace can be made: {refusal}")
    return Watched(
        *isolated, "sh", "-c", PAIR.format(server=server, client=client), env={"UCX_TLS": "tcp,self"}
    )


def test_a_shell_pipeline():
    command = "sh", "-c", "seq 5000 | sort -r | gzip | gunzip | awk '{ sum += $1 } END { print sum }'"
    watched = Watched("-q", *command)
    watched.assert_clean(made=0)
    assert watched.output == run(command).stdout == "12502500\n"
    assert watched.report["notes"] == []


@pytest.mark.slow
@pytest.mark.parametrize("options", ["-p tcp -e msg", "-p tcp -e rdm", "-p sockets -e rdm"])
def test_fi_pingpong(options):
    command = f"fi_pingpong {options} -I 10 -S 4096 -c"
    watched = pair(f"{command} -B 4711", f"{command} -P 4711 127.0.0.1")
    watched.assert_clean()
    assert "usec/xfer" in watched.output


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tag_lat", "ucp_put_bw"])
def test_ucx_perftest(kind):
    watched = pair("ucx_perftest -p 4711", f"ucx_perftest 127.0.0.1 -p 4711 -t {kind} -n 20 -w 2 -s 4096")
    watched.assert_clean()
    assert "Final:" in watched.output and watched.made >= 4


@pytest.mark.slow
@pytest.mark.parametrize("flavour", ["openmpi", "mpich"])
@pytest.mark.parametrize("benchmark", ["helloworld", "ringtest -l 5", "pingpong -n 4096 -s 1 -l 5"])
def test_mpi4py_benchmarks(flavour, benchmark):
    pytest.importorskip("mpi4py")
    if flavour == "mpich":
        launcher = need_program(str(MPICH / "bin" / "mpiexec.gforker"))
        env = {"MPI4PY_LIBMPI": str(MPICH / "lib" / "libmpi.so.12")}
        env["PYTHONIOENCODING"] = "ascii:replace"  # This launcher stops reading at a byte above ASCII.
    else:
        launcher, env = need_program("mpirun.openmpi"), {}
    command = launcher, "-n", "2", sys.executable, "-m", "mpi4py.bench", *benchmark.split()
    watched = Watched(*command, env=env)
    watched.assert_clean()
    assert watched.output.count("\n") == run(command, env=LOOPBACK | env).stdout.count("\n") > 0
