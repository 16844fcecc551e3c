"""`pool.c_api` inside `@njit` code, `nogil` and cached functions too. It needs Numba, which the `jit` extra brings.

Each function takes `pool.c_api` first, and returns what its namesake in mpool.h does.

`HIT_ONLY` is a flag of `acquire`. With it, every miss gives `-EWOULDBLOCK`, so the transport is never called.

`NO_GIL` is a flag of `acquire`. With it, a miss that needs Python gives `-EWOULDBLOCK`.
"""

from typing import Any

try:
    from llvmlite import ir
    from numba import types
    from numba.core import cgutils
    from numba.extending import intrinsic
except ModuleNotFoundError as missing:
    missing.add_note("mpool.jit needs Numba. Run `pip install numba`, or install mpool with its `jit` extra.")
    raise

from mpool._native.layout import HIT_ONLY, NO_GIL, CacheTable, RegionOut

__all__ = ["HIT_ONLY", "NO_GIL", "acquire", "invalidate", "release"]

_WORD, _INT = ir.IntType(64), ir.IntType(32)
_REGION_FIELDS = len(RegionOut._fields_)


def _call(builder: Any, api: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    def field(name: str) -> Any:
        return builder.load(
            builder.inttoptr(builder.add(api, _WORD(getattr(CacheTable, name).offset)), _WORD.as_pointer())
        )

    shape = ir.FunctionType(result, [_WORD, *(argument.type for argument in arguments)])
    return builder.sext(
        builder.call(builder.inttoptr(field(name), shape.as_pointer()), [field("cache"), *arguments]), _WORD
    )


def _acquire(typing_context: Any, api: Any, address: Any, nbytes: Any, flags: Any) -> Any:
    result = types.Tuple([types.int64] * 3 + [types.uint64] * 3)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        api, address, nbytes, flags = arguments
        region = cgutils.alloca_once(builder, ir.ArrayType(_WORD, _REGION_FIELDS), zfill=True)
        ticket = _call(builder, api, "acquire", _WORD, [address, nbytes, builder.trunc(flags, _INT), region])
        fields = cgutils.unpack_tuple(builder, builder.load(region), _REGION_FIELDS)
        return context.make_tuple(builder, result, [ticket, *fields])

    return result(*[types.int64] * 4), generate


def _release(typing_context: Any, api: Any, ticket: Any) -> Any:
    return types.int64(types.int64, types.int64), _forward_to("release")


def _invalidate(typing_context: Any, api: Any, address: Any, nbytes: Any) -> Any:
    return types.int64(*[types.int64] * 3), _forward_to("invalidate")


def _forward_to(name: str) -> Any:
    return lambda context, builder, signature, arguments: _call(
        builder, arguments[0], name, _INT, list(arguments[1:])
    )


acquire = intrinsic(_acquire)
"""`acquire(api, address, nbytes, flags)` returns `(ticket, base, nbytes, local, remote, handle)`.

`flags` are `btl.Access` bits, with `HIT_ONLY` or `NO_GIL` if wanted. A negative ticket is an errno. Keys are `uint64`.
"""
release = intrinsic(_release)
"""`release(api, ticket)` gives up the hold, and returns 0 or a negative errno."""
invalidate = intrinsic(_invalidate)
"""`invalidate(api, address, nbytes)` makes each region that touches the range stale. Returns 0 or a negative errno."""
