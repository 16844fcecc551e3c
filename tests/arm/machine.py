"""Puts together the Arm guest's disks and Linux kernel from Debian's arm64 packages and PyPI's aarch64 wheels.

Packages are only unpacked, so no Arm code runs on the host. apt works in a folder of its own, so nothing here
needs root or changes what the host has installed.
"""

import hashlib
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent
FOLDER = Path(sys.prefix, "arm")
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
CHECKOUT = "/checkout"  # Where the guest keeps its copy of the source.

# Debian 13, because on Arm the userfaultfd monitor needs Linux 6.10.
SUITE, PYTHON = "trixie", "3.13"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
KERNELS = {"4k": "linux-image-arm64", "16k": "linux-image-arm64-16k"}
MODULES = ("virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "9pnet_virtio", "9p")
PACKAGES = (
    *("base-files", "bash", "dash", "coreutils", "grep", "sed", "libc-bin", "busybox-static"),
    *("python3", "libpython3-dev", "gcc", "g++", "libc6-dev", "binutils", "strace"),
    *("liburing-dev", "libibverbs-dev", "libucx-dev", "libjemalloc2", "libtcmalloc-minimal4t64"),
)
WHEELS = ("numba", "pytest", "hypothesis")  # Beside the project's own dependencies.
PLATFORMS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")


def output_of(*command, env=None, **options):
    environment = os.environ | {"PATH": PATH} | (env or {})
    result = subprocess.run(command, capture_output=True, env=environment, **options)
    if result.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{result.stderr.decode(errors='replace')}")
    return result.stdout


def debian_mirror():
    if mirror := os.environ.get("DEBIAN_MIRROR"):
        return mirror
    listed = output_of("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").decode().split()
    if not listed:
        sys.exit("apt knows no Debian mirror. Run `apt-get update`, or set DEBIAN_MIRROR to one.")
    return listed[0]


def private_apt(folder):
    """Returns the options for an apt that sees an arm64 machine with nothing installed."""
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "archives/partial").mkdir(parents=True)
    (folder / "status").touch()
    (folder / "sources.list").write_text(f"deb [signed-by={KEYRING}] {debian_mirror()} {SUITE} main\n")
    settings = {
        "Dir::State": folder,
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder,
        "Dir::Etc::sourcelist": folder / "sources.list",
        "Dir::Etc::sourceparts": os.devnull,
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Install-Recommends": "no",
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    output_of("apt-get", *options, "update")
    return options


def kept(name, make):
    """Returns a file or folder that `make(scratch)` built, in this run or an earlier one."""
    if not (FOLDER / name).exists():
        FOLDER.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            make(Path(scratch)).rename(FOLDER / name)
    return FOLDER / name


def kernel(page_size):
    """Returns a folder with `vmlinuz`, `busybox`, and the modules, named so that they sort in loading order."""

    def download(scratch):
        apt = private_apt(scratch / "apt")
        depends = output_of("apt-cache", *apt, "depends", KERNELS[page_size]).decode()
        version = re.search(r"Depends: linux-image-(\S+)", depends)[1]
        print(f"Downloading Linux {version}", flush=True)
        output_of("apt-get", *apt, "download", f"linux-image-{version}", "busybox-static", cwd=scratch)
        for package in scratch.glob("*.deb"):
            output_of("dpkg-deb", "-x", package, scratch)
        (scratch / "lib").symlink_to("usr/lib")
        output_of("depmod", "-b", scratch, version)
        listed = output_of("modprobe", "-d", scratch, "-S", version, "--show-depends", "-a", *MODULES)
        made = scratch / "made"
        (made / "modules").mkdir(parents=True)
        for number, module in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", listed.decode(), re.M))):
            (made / f"modules/{number:03}.ko").write_bytes(lzma.decompress(Path(module).read_bytes()))
        shutil.copy(scratch / f"boot/vmlinuz-{version}", made / "vmlinuz")
        shutil.copy(scratch / "usr/bin/busybox", made)
        return made

    return kept(f"linux-{SUITE}-{page_size}", download)


def unpack_debian(tree, scratch):
    apt = private_apt(scratch / "apt")
    output_of("apt-get", *apt, "install", "--download-only", "--yes", *PACKAGES)
    for package in sorted(scratch.glob("apt/archives/*.deb")):
        output_of("dpkg-deb", "-x", package, tree)
    # What the packages' scripts would have made.
    (tree / "usr/bin/cc").symlink_to("gcc")
    (tree / "usr/bin/c++").symlink_to("g++")
    (tree / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (tree / "etc/group").write_text("root:x:0:\n")


def install_wheels(tree):
    """Installs the project as if in editable mode, so that the disk does not depend on its source."""
    site = tree / f"usr/local/lib/python{PYTHON}/dist-packages"
    target = [f"--target={site}", f"--python-version={PYTHON}", *(f"--platform={name}" for name in PLATFORMS)]
    install = [sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:", *target]
    # The guest builds its own libraries.
    output_of(*install, ROOT, *WHEELS, env={"HATCH_BUILD_NO_HOOKS": "1"})
    for package in ("btl", "leakcheck", "mpool"):
        shutil.rmtree(site / package)
    (site / "checkout.pth").write_text(f"{CHECKOUT}\n")
    for name in ("mpool", "leakcheck"):
        script = tree / "usr/bin" / name
        script.write_text("#!/usr/bin/python3\n" + (site / "bin" / name).read_text().partition("\n")[2])
        script.chmod(0o755)


def system_disk():
    def build(scratch):
        print(f"Downloading Debian {SUITE} for arm64, and the aarch64 wheels", flush=True)
        for outdated in FOLDER.glob("system-*.ext4"):
            outdated.unlink()
        unpack_debian(scratch / "tree", scratch)
        install_wheels(scratch / "tree")
        output_of("mke2fs", "-q", "-t", "ext4", "-d", scratch / "tree", scratch / "disk", "6G")
        return scratch / "disk"

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    recipe = repr((SUITE, PACKAGES, WHEELS, project["dependencies"], project["scripts"]))
    return kept(f"system-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}.ext4", build)
