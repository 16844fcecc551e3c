"""Programs that others wrote run unchanged, and with no report."""

import sys
import tempfile
from pathlib import Path

import pytest
from watched import LOOPBACK, Watched, mpi4py_launcher_and_environment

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
@pytest.mark.parametrize("flavour", ["openmpi", "openmpi5", "mpich"])
@pytest.mark.parametrize("benchmark", ["helloworld", "ringtest -l 5", "pingpong -n 4096 -s 1 -l 5"])
def test_mpi4py_benchmarks(flavour, benchmark):
    launcher, env = mpi4py_launcher_and_environment(flavour)
    command = launcher, "-n", "2", sys.executable, "-m", "mpi4py.bench", *benchmark.split()
    watched = Watched(*command, env=env)
    watched.assert_clean()
    assert watched.output.count("\n") == run(command, env=LOOPBACK | env).stdout.count("\n") > 0


@pytest.mark.slow
def test_hpcc(tmp_path):
    hpcc, sample = need_program("hpcc"), Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
    (tmp_path / "hpccinf.txt").write_text(sample.read_text().replace("\n1000 ", "\n300 "))
    watched = Watched("--require-activity=yes", need_program("mpirun.openmpi"), "-n", "4", hpcc, cwd=tmp_path)
    watched.assert_clean()
    assert "Success=1" in (tmp_path / "hpccoutf.txt").read_text()


def assert_passes(watched):
    """Returns the functions at which there are warnings."""
    assert (watched.status, watched.leaks, watched.errors) == (0, [], []), watched.text
    return {warning["stack"][0]["function"] for warning in watched.warnings}


@pytest.mark.slow
def test_gpg(tmp_path):
    """It unmaps its locked memory as it exits. Its agent locks a pool, forks, and leaves the pool in the parent."""
    (tmp_path / "plain").write_text("secret\n")
    gpg = f"{need_program('gpg')} --batch --passphrase word"
    script = f"{gpg} --symmetric plain && {gpg} --decrypt plain.gpg; gpgconf --kill gpg-agent"
    with tempfile.TemporaryDirectory() as home:  # A socket's path must be short.
        watched = Watched("sh", "-c", script, cwd=tmp_path, env={"GNUPGHOME": home})
    assert (assert_passes(watched), watched.output) == ({"munmap"}, "secret\n")


@pytest.mark.slow
def test_ssh_keygen(tmp_path):
    keygen = need_program("ssh-keygen")
    script = f"{keygen} -q -t ed25519 -N password -f key && {keygen} -y -P password -f key"
    watched = Watched("sh", "-c", script, cwd=tmp_path)
    watched.assert_clean()
    assert watched.output.startswith("ssh-ed25519 ")


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--iodepth=4", "--thread", "--iomem=mmap --lockmem=1M"])
def test_fio_with_fixed_buffers(options):
    """It frees its buffers, and then closes their ring."""
    job = f"--name=job --ioengine=io_uring --fixedbufs --size=1M --rw=write --verify=crc32 {options}"
    watched = Watched(need_program("fio"), *job.split())
    assert assert_passes(watched) == {"close"} and "err= 0" in watched.output
