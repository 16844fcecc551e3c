"""Reading the arguments of a method that a kernel serves. Whatever is unusual or wrong is left to Python."""

from leakcheck._spi import I64, PERMANENT, Struct, c_struct
from mpool._kernels.compiler.decorators import inlined, kernel, outlined
from mpool._kernels.compiler.intrinsics import bindings, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import argument, type_of
from mpool._kernels.core.bits import has_any
from mpool._native.layout import HOST_LIMIT, LARGEST_BLOCK, MIN_ALIGNMENT, Object

HEAP_TYPE = 1 << 9
DECLINED = -1  # In place of a result, which is an object, or 0 with an exception set.
AT_LEAST = 5  # Py_GE.

# The keyword arguments, as bits.
TAKES_ALIGNMENT, TAKES_DTYPE, TAKES_LABEL, TAKES_PERMANENT, TAKES_TIMEOUT = 1, 2, 4, 8, 16
TAKES_ACCESS, TAKES_CACHE, TAKES_WHOLE = 32, 64, 128
FROM_THE_POOL = -1  # For an option that was not given.


@c_struct
class Keywords(Struct):
    alignment: I64
    flags: I64  # For the record.
    label: I64
    may_wait: I64
    access: I64
    mode: I64
    whole: I64
    dtype: Object


@outlined
def call_in_python(method: Object, this: Object, arguments: int, count: int, names: Object) -> Object:
    bound = c.PyMethod_New(method, this)
    if bound == 0:
        return 0
    result = c.PyObject_Vectorcall(bound, arguments, count, names)
    c.Py_DecRef(bound)
    return result


@inlined
def or_python(
    result: Object, method: Object, this: Object, arguments: int, count: int, names: Object
) -> Object:
    return call_in_python(method, this, arguments, count, names) if result == DECLINED else result


@kernel
def size_argument(value: Object) -> int:
    """An integer, numpy's too, within a host's address space; else 0. No `__index__` in Python is run."""
    is_builtin = type_of(value) == bindings().int_type or (
        value != bindings().true and not c.PyType_GetFlags(type_of(value)) & HEAP_TYPE
    )
    number = c.PyLong_AsLongLong(value) if is_builtin else 0
    if number == -1:
        c.PyErr_Clear()
    return number if 0 < number < HOST_LIMIT // 2 else 0


@kernel
def is_seconds(value: Object) -> bool:
    is_number = type_of(value) in (bindings().int_type, bindings().float_type)
    return is_number and c.PyObject_RichCompareBool(value, bindings().zero, AT_LEAST) == 1


@kernel
def known_label(value: Object) -> int:
    """Its number, or 0 until Python has checked and numbered it."""
    number = c.PyDict_GetItem(tables().labels, value) if type_of(value) == bindings().str_type else 0
    return c.PyLong_AsLongLong(number) if number != 0 else 0


@kernel
def read_keyword(name: Object, value: Object, taken: int, keywords: Keywords) -> bool:
    known = bindings()
    if name == known.name_alignment and has_any(taken, TAKES_ALIGNMENT):
        number = size_argument(value)
        keywords.alignment = max(number, MIN_ALIGNMENT)
        return 0 < number <= LARGEST_BLOCK and (number & (number - 1)) == 0
    if name == known.name_label and has_any(taken, TAKES_LABEL):
        keywords.label = known_label(value)
        return keywords.label != 0 or value == known.none
    if name == known.name_dtype and has_any(taken, TAKES_DTYPE):
        keywords.dtype = value
        return True
    if name == known.name_permanent and has_any(taken, TAKES_PERMANENT):
        keywords.flags = PERMANENT * (value == known.true)
        return value in (known.true, known.false)
    if name == known.name_whole and has_any(taken, TAKES_WHOLE):
        keywords.whole = value == known.true
        return value in (known.true, known.false)
    if name == known.name_timeout and has_any(taken, TAKES_TIMEOUT):
        keywords.may_wait = value != known.none
        return value == known.none or is_seconds(value)
    if name == known.name_access and has_any(taken, TAKES_ACCESS):
        if type_of(value) == known.access_type:
            keywords.access = c.PyLong_AsLongLong(value)
            c.PyErr_Clear()  # One that is too large reads as -1, and goes to Python.
        return value == known.none or keywords.access != FROM_THE_POOL
    if name == known.name_cache and has_any(taken, TAKES_CACHE):
        mode = c.PyDict_GetItem(known.modes, value) if type_of(value) == known.str_type else 0
        if mode != 0:
            keywords.mode = c.PyLong_AsLongLong(mode)
        return value == known.none or mode != 0
    return False


@inlined
def read_keywords(arguments: int, count: int, names: Object, taken: int, keywords: Keywords) -> bool:
    """Returns whether all are plain, and among those that the method takes. No Python code runs."""
    keywords.alignment = MIN_ALIGNMENT
    keywords.access = keywords.mode = FROM_THE_POOL
    for position in range(c.PyTuple_Size(names) if names != 0 else 0):
        value = argument(arguments, count + position)
        if not read_keyword(c.PyTuple_GetItem(names, position), value, taken, keywords):
            return False
    return True
