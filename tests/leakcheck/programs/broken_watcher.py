"""The `leakcheck` command, from an installation whose watcher is damaged."""

import sys
from pathlib import Path

from leakcheck._command.main import main
from leakcheck._watcher import build

damaged = Path(f"{build.LIBRARY_PREFIX}damaged.so").absolute()
damaged.write_bytes(b"not a library" * 10)
build.WATCHER.path = str(damaged)
sys.exit(main())
