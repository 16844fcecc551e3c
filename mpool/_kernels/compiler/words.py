"""Teaches Numba the words that `layout` marks as `Distinct`, such as `Hold`. At run time each is a plain integer.

A word can be passed, stored, tested for truth, and compared with another of its kind. It has no arithmetic. A literal
that is 0 or negative stands for "none" or a failure, and fits every kind. `int(hold)` and `Hold(number)` convert.
"""

import functools
import operator
from typing import Any, get_args

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin, lower_cast, models, register_model

from mpool._native import layout

WORD = ir.IntType(64)
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


class Word(types.Type):  # type: ignore[misc]
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return (
            Conversion.safe if isinstance(other, types.IntegerLiteral) and other.literal_value <= 0 else None
        )


def word_type(hint: Any) -> Any:
    """The type of an annotation whose values are integers."""
    return next(
        (Word(note.name) for note in get_args(hint) if isinstance(note, layout.Distinct)), types.int64
    )


def _allow(function: Any, signature: Any, emit: Any) -> None:
    infer_global(function, types.Function(make_concrete_template(str(function), function, [signature])))
    lower_builtin(function, *signature.args)(lambda context, builder, _, arguments: emit(builder, *arguments))


def _compare(sign: str, builder: Any, first: Any, second: Any = WORD(0)) -> Any:  # noqa: B008
    return builder.icmp_signed(sign, first, second)


def define_word(hint: Any) -> None:
    word = word_type(hint)
    for sign, name in _COMPARISONS.items():
        _allow(getattr(operator, name), types.boolean(word, word), functools.partial(_compare, sign))
    _allow(bool, types.boolean(word), functools.partial(_compare, "!="))
    _allow(operator.not_, types.boolean(word), functools.partial(_compare, "=="))
    _allow(int, types.int64(word), lambda builder, value: value)
    _allow(hint, word(types.int64), lambda builder, value: value)


register_model(Word)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, WORD))
lower_cast(types.IntegerLiteral, Word)(lambda context, builder, literal, *_: WORD(literal.literal_value))
for _hint in (layout.Object, layout.RegionIndex, layout.Hold, layout.Ticket):
    define_word(_hint)
