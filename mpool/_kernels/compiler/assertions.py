"""The checked build, which MPOOL_DEBUG=1 asks for. In the ordinary build, nothing of it is compiled in."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mpool._kernels.compiler.decorators import EXTERNAL_PREFIX, EXTERNALS
from mpool._kernels.compiler.words import WORD
from mpool._native.target import is_checked_build

CHECKED = is_checked_build()  # Put a check that calls other kernels under `if CHECKED:`.
_STANDARD_ERROR = 2
EXTERNALS.extend(["write", "abort"])


def _call(builder: Any, name: str, *arguments: Any) -> None:
    shape = ir.FunctionType(ir.VoidType(), [WORD] * len(arguments))
    builder.call(cgutils.get_or_insert_function(builder.module, shape, EXTERNAL_PREFIX + name), arguments)


def _type_require(typing_context: Any, condition: Any, rule: Any) -> Any:
    if not isinstance(rule, types.StringLiteral):
        return None
    text = f"mpool: a kernel found this rule broken: {rule.literal_value}\n"

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if CHECKED:
            with builder.if_then(
                builder.not_(context.is_true(builder, condition, arguments[0])), likely=False
            ):
                address = builder.ptrtoint(context.insert_const_string(builder.module, text), WORD)
                _call(builder, "write", WORD(_STANDARD_ERROR), address, WORD(len(text)))
                _call(builder, "abort")
        return context.get_dummy_value()

    return types.void(condition, rule), generate


# require(condition, "the rule"): in the checked build, names the rule and aborts unless the condition holds.
require = intrinsic(prefer_literal=True)(_type_require)
