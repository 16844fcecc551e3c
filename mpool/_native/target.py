"""What the build and the loader must agree on."""

import os
from typing import Any

BUILTIN_PREFIX = "builtin_"
SYMBOL_LIST = "mpool_symbols"
LACKS_FUNCTIONS = 3  # The build's exit status where the interpreter or libc lacks what the kernels call.


def is_checked_build() -> bool:
    """MPOOL_DEBUG=1 asks for kernels that assert their invariants, and abort where one is broken."""
    return os.environ.get("MPOOL_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off")


def target_machine() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Each section is mapped on its own, maybe on the far side of a large array, so 32-bit offsets would not do.
    return llvm.Target.from_default_triple().create_target_machine(reloc="static", codemodel="large", opt=2)
