#!/usr/bin/env python3
"""Runs tests/guest in a QEMU guest that has a Soft-RoCE adapter:  tests/guest/run.py [pytest arguments]

The guest has no network card. It sees this machine's files, and what it writes stays in its memory. Inside,
`rxe0` is active on the dummy link `d0` (10.77.0.1, GID index 1), and the tests run as root.

Needs Debian's qemu-system-x86, busybox-static, cpio, kmod, iproute2 and ibverbs-providers. Debian's kernel is
downloaded once, with `apt-get download`, into ~/.cache/mpool-guest.
"""

import argparse
import fcntl
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpool-guest"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
PROGRAMS = ("qemu-system-x86_64", "busybox", "cpio", "modprobe", "depmod", "rdma", "apt-get")
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay", "dummy", "crc32_generic", "rdma_rxe", "rdma_ucm")
PASSED_ON = ("HOME", "CI", "PYTHONPATH")
KVM_BOOT_SECONDS = 15

INIT = """#!/busybox sh
/busybox mkdir -p /bin /host /changes /root /exchange
/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
mount -t 9p -o trans=virtio,version=9p2000.L exchange /exchange
touch /exchange/booted
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /root
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t devtmpfs dev /root/dev
mkdir -p /root/dev/shm
mount -t tmpfs shm /root/dev/shm
ln -s /proc/self/fd /root/dev/fd
chroot /root /bin/sh -ec "$(cat /exchange/command)" < /root/dev/null
echo $? > /exchange/status
poweroff -f
"""

SET_UP = """
ip link set lo up
ip link add d0 type dummy
ip address add 10.77.0.1/24 dev d0
ip link set d0 up
rdma link add rxe0 type rxe netdev d0
"""


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PATH": PATH}, **options)
    if result.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{result.stderr.decode(errors='replace')}")
    return result.stdout


def download_kernel(folder):
    """Keeps the kernel, and the modules that the guest loads, named so that they sort in loading order."""
    depends = output_of("apt-cache", "depends", "linux-image-amd64").decode()
    version = re.search(r"Depends: linux-image-(\S+)", depends)[1]
    print(f"Downloading Linux {version}", flush=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        scratch = Path(scratch)
        output_of("apt-get", "download", f"linux-image-{version}", cwd=scratch)
        output_of("dpkg-deb", "-x", next(scratch.glob("*.deb")), scratch)
        if not (scratch / "lib").exists():
            (scratch / "lib").symlink_to("usr/lib")
        output_of("depmod", "-b", scratch, version)
        listed = output_of("modprobe", "-d", scratch, "-S", version, "--show-depends", "-a", *MODULES)
        kept = scratch / "kept"
        (kept / "modules").mkdir(parents=True)
        for number, module in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", listed.decode(), re.M))):
            shutil.copy(module, kept / "modules" / f"{number:03}-{Path(module).name}")
        shutil.copy(scratch / "boot" / f"vmlinuz-{version}", kept / "vmlinuz")
        kept.rename(folder)


def cached_kernel():
    CACHE.mkdir(parents=True, exist_ok=True)
    folder = CACHE / "+".join(MODULES)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            download_kernel(folder)
    return folder


def write_initramfs(kernel, scratch):
    tree = scratch / "initramfs"
    shutil.copytree(kernel / "modules", tree / "modules")
    shutil.copy(shutil.which("busybox", path=PATH), tree / "busybox")
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    (scratch / "initrd").write_bytes(output_of("cpio", "-o", "-H", "newc", input=names.encode(), cwd=tree))
    return scratch / "initrd"


def guest_command(pytest_arguments):
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    variables |= {"PATH": PATH, "IN_RDMA_GUEST": "1", "COLUMNS": "110"}
    pytest = [sys.executable, "-m", "pytest", "-m", "", "-o", f"testpaths={HERE}", "--color=no"]
    return "\n".join(
        [
            *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
            SET_UP,
            f"cd {shlex.quote(str(HERE.parent.parent))}",
            shlex.join([*pytest, *pytest_arguments]),
        ]
    )


def boot(accelerator, kernel, initrd, exchange, timeout):
    """Returns whether the guest came up. /dev/kvm can exist and still not run one."""
    command = [
        *("qemu-system-x86_64", "-accel", accelerator, "-cpu", "max", "-m", "2G", "-no-reboot"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio"),
        *("-kernel", kernel / "vmlinuz", "-initrd", initrd, "-append", "console=ttyS0 loglevel=1 panic=-1"),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-virtfs", f"local,path={exchange},mount_tag=exchange,security_model=none"),
    ]
    started = time.monotonic()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as guest:
        try:
            while guest.poll() is None:
                waited = time.monotonic() - started
                if accelerator == "kvm" and waited > KVM_BOOT_SECONDS and not (exchange / "booted").exists():
                    break
                if waited > timeout:
                    sys.exit(f"The guest did not finish within {timeout:g} s; see --guest-timeout.")
                time.sleep(0.1)
        finally:
            guest.kill()
    return (exchange / "booted").exists()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--accel", choices=["kvm", "tcg"], help="default: kvm where it works, else tcg")
    parser.add_argument("--guest-timeout", type=float, default=1200, metavar="SECONDS")
    options, pytest_arguments = parser.parse_known_args()
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        sys.exit(f"Not installed: {', '.join(missing)}. See --help for the packages.")
    kernel = cached_kernel()
    kvm_failed = CACHE / f"kvm-failed-{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    usable = (
        ["kvm", "tcg"] if os.access("/dev/kvm", os.R_OK | os.W_OK) and not kvm_failed.exists() else ["tcg"]
    )
    with tempfile.TemporaryDirectory() as scratch:
        initrd, exchange = write_initramfs(kernel, Path(scratch)), Path(scratch, "exchange")
        exchange.mkdir()
        (exchange / "command").write_text(guest_command(pytest_arguments))
        for accelerator in [options.accel] if options.accel else usable:
            print(f"Starting the guest with {accelerator}", flush=True)
            if boot(accelerator, kernel, initrd, exchange, options.guest_timeout):
                break
            if accelerator == "kvm":
                kvm_failed.touch()
        status = exchange / "status"
        sys.exit(int(status.read_text()) if status.exists() else "The guest stopped before the tests ended.")


if __name__ == "__main__":
    main()
