#!/usr/bin/env python3
"""Runs the demo and the core tests on an emulated Arm machine:  tests/arm/run.py [pytest arguments]

The guest has no network card, and sees nothing of this machine but a copy of the checkout. The tests run as root.
Needs Debian's qemu-system-arm, cpio, kmod and e2fsprogs. CONTRIBUTING.md has the details.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import machine
from machine import CHECKOUT, PATH, ROOT, output_of

PROGRAMS = ("qemu-system-aarch64", "apt-get", "cpio", "depmod", "modprobe", "mke2fs", "git")
TESTS = Path(__file__).with_name("tests.txt")
TIME_SCALE = 20
DEMO = "mpool replay --backend auto scenarios/teardown/orphaned-pool.scn scenarios/teardown/no-ports.scn"

INIT = f"""#!/busybox sh
/busybox mkdir -p /bin /dev /system /exchange
/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module; done
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 exchange /exchange
mount -t ext4 /dev/vda /system
mkdir -p /system{CHECKOUT} /dev/shm
mount -t proc proc /system/proc
mount -t sysfs sys /system/sys
mount -t tmpfs tmp /system/tmp
mount -o bind /dev /system/dev
mount -t tmpfs shm /system/dev/shm
ln -s /proc/self/fd /dev/fd
ip link set lo up
# The built libraries stay from one run to the next, since they take many minutes to compile here.
find /system{CHECKOUT} -type f ! -name '*.pyc' ! -path '*/lib/*' -exec rm {{}} +
tar -xf /exchange/checkout.tar -C /system{CHECKOUT}
chroot /system /bin/sh -ec "$(cat /exchange/command)" < /dev/null
echo $? > /exchange/status
sync
poweroff -f
"""

SET_UP = f"""
export HOME=/root PATH=/usr/bin:/usr/sbin LANG=C.UTF-8 COLUMNS=110 TESTS_TIME_SCALE={TIME_SCALE}
test -f /etc/ld.so.cache || ldconfig
cd {CHECKOUT}
echo "$(uname -srm), $(python3 --version), pages of $(getconf PAGE_SIZE) bytes"
python3 tools/build_libraries.py >/dev/null
sync
"""


def write_initramfs(kernel, scratch):
    tree = scratch / "initramfs"
    shutil.copytree(kernel, tree, ignore=shutil.ignore_patterns("vmlinuz"))
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    (scratch / "initrd").write_bytes(output_of("cpio", "-o", "-H", "newc", input=names.encode(), cwd=tree))
    return scratch / "initrd"


def pack_checkout(archive):
    listed = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT) as tar:
        for name in listed.decode().split("\0"):
            if (ROOT / name).is_file():
                tar.add(ROOT / name, name)


def guest_command(options, pytest_arguments):
    if options.command:
        return SET_UP + options.command
    pytest = ["python3", "-m", "pytest", "-q", "-rfEs", "--color=no", *pytest_arguments]
    if any((ROOT / word.partition("::")[0]).exists() for word in pytest_arguments):
        return SET_UP + shlex.join(pytest)
    return f"{SET_UP}{DEMO}\n{shlex.join([*pytest, *shlex.split(TESTS.read_text(), comments=True)])}"


def boot(kernel, initrd, disk, exchange, timeout):
    command = [
        # The core of Graviton 2 and Ampere Altra. Two of them, so that threads really run side by side.
        *("qemu-system-aarch64", "-machine", "virt", "-cpu", "neoverse-n1", "-smp", "2", "-m", "4G"),
        *(
            "-accel",
            "tcg",
            "-no-reboot",
            "-nodefaults",
            "-nic",
            "none",
            "-display",
            "none",
            "-serial",
            "stdio",
        ),
        *("-kernel", kernel / "vmlinuz", "-initrd", initrd, "-append", "console=ttyAMA0 loglevel=1 panic=-1"),
        *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
        *("-virtfs", f"local,path={exchange},mount_tag=exchange,security_model=none"),
    ]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, timeout=timeout)
    except subprocess.TimeoutExpired:
        sys.exit(f"The guest did not finish within {timeout:g} s; see --guest-timeout.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--page-size", choices=machine.KERNELS, default="4k")
    parser.add_argument("--command", help="a shell command to run in the guest, in place of the tests")
    parser.add_argument("--guest-timeout", type=float, default=7200, metavar="SECONDS")
    options, pytest_arguments = parser.parse_known_args()
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        sys.exit(f"Not installed: {', '.join(missing)}. See --help for the packages.")
    kernel, disk = machine.kernel(options.page_size), machine.system_disk()
    with tempfile.TemporaryDirectory() as scratch:
        initrd, exchange = write_initramfs(kernel, Path(scratch)), Path(scratch, "exchange")
        exchange.mkdir()
        pack_checkout(exchange / "checkout.tar")
        (exchange / "command").write_text(guest_command(options, pytest_arguments))
        boot(kernel, initrd, disk, exchange, options.guest_timeout)
        status = exchange / "status"
        sys.exit(int(status.read_text()) if status.exists() else "The guest stopped before the tests ended.")


if __name__ == "__main__":
    main()
