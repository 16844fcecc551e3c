"""Compiles the shared libraries whenever a wheel is built, or the checkout is installed in editable mode."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LibrariesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        is_wheel = version != "editable"
        command = [sys.executable, "tools/build_libraries.py", *["--for-wheel"] * is_wheel]
        built = subprocess.run(command, cwd=self.root, stdout=subprocess.PIPE, text=True)
        if built.returncode:
            sys.exit(built.returncode)  # It has said why, and a traceback would bury that.
        if is_wheel:
            # The tag names one version of CPython, since the stable ABI does not promise the layouts that we read.
            build_data.update(pure_python=False, infer_tag=True)
            build_data["force_include"] |= {
                str(Path(self.root, name)): name for name in built.stdout.splitlines()
            }
