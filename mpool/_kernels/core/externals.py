"""The functions of libc and of the interpreter that the kernels call."""

from leakcheck._spi import I32, I64, Struct, layout
from mpool._kernels.compiler.decorators import CInt, external
from mpool._native.layout import Object

PYBUF_WRITABLE, PYBUF_STRIDES, PYBUF_ANY_CONTIGUOUS = 0x1, 0x18, 0x98


@layout
class ObjectHead(Struct):
    refcount: I64
    type: Object


@layout
class ArgumentPair(Struct):
    first: Object
    second: Object
    third: Object


@layout
class PyBuffer(Struct):
    buf: I64
    obj: Object
    len: I64
    itemsize: I64
    readonly: I32
    ndim: I32
    format: I64
    shape: I64
    strides: I64
    suboffsets: I64
    internal: I64


@external
def pthread_mutex_lock(mutex: int) -> CInt: ...


@external
def pthread_mutex_unlock(mutex: int) -> CInt: ...


@external
def sched_yield() -> CInt: ...


@external
def __errno_location() -> int: ...


@external
def ioctl(fd: CInt, request: int, argument: int) -> CInt: ...


@external
def poll(fds: int, count: int, timeout: CInt) -> CInt: ...


@external
def read(fd: CInt, buffer: int, nbytes: int) -> int: ...


@external
def close(fd: CInt) -> CInt: ...


@external
def time(result: int) -> int: ...


@external
def madvise(address: int, nbytes: int, advice: CInt) -> CInt: ...


@external
def munmap(address: int, nbytes: int) -> CInt: ...


@external
def memset(address: int, byte: CInt, nbytes: int) -> int: ...


@external
def memcpy(target: int, source: int, nbytes: int) -> int: ...


@external
def memcmp(first: int, second: int, nbytes: int) -> CInt: ...


@external
def Py_IncRef(value: Object) -> None: ...


@external
def Py_DecRef(value: Object) -> None: ...


@external
def PyCapsule_New(pointer: int, name: int, destructor: int) -> Object: ...


@external
def PyCapsule_GetPointer(capsule: Object, name: int) -> int: ...


@external
def PyCapsule_GetContext(capsule: Object) -> int: ...


@external
def PyCapsule_SetContext(capsule: Object, context: int) -> CInt: ...


@external
def PyErr_Clear() -> None: ...


@external
def PyErr_Occurred() -> Object: ...


@external
def PyEval_GetFrame() -> Object: ...


@external
def PyFrame_GetBack(frame: Object) -> Object: ...


@external
def PyFrame_GetCode(frame: Object) -> Object: ...


@external
def PyFrame_GetLasti(frame: Object) -> CInt: ...


@external
def PyList_Append(items: Object, value: Object) -> CInt: ...


@external
def PyList_GetItem(items: Object, index: int) -> Object: ...


@external
def PyList_SetItem(items: Object, index: int, value: Object) -> CInt: ...


@external
def PyList_SetSlice(items: Object, low: int, high: int, values: Object) -> CInt: ...


@external
def PyList_Size(items: Object) -> int: ...


@external
def PyLong_AsLongLong(value: Object) -> int: ...


@external
def PyLong_AsUnsignedLongLong(value: Object) -> int: ...


@external
def PyLong_FromLongLong(value: int) -> Object: ...


@external
def PyLong_FromUnsignedLongLong(value: int) -> Object: ...


@external
def PyMemoryView_FromObject(value: Object) -> Object: ...


@external
def PyMethod_New(function: Object, instance: Object) -> Object: ...


@external
def PyObject_CallNoArgs(function: Object) -> Object: ...


@external
def PyObject_CallOneArg(function: Object, argument: Object) -> Object: ...


@external
def PyObject_CheckBuffer(value: Object) -> CInt: ...


@external
def PyObject_GetBuffer(value: Object, view: PyBuffer, flags: CInt) -> CInt: ...


@external
def PyBuffer_Release(view: PyBuffer) -> None: ...


@external
def PyObject_Vectorcall(function: Object, arguments: int, count: int, names: Object) -> Object: ...


@external
def PySet_Add(items: Object, value: Object) -> CInt: ...


@external
def PyTraceMalloc_Track(domain: CInt, address: int, nbytes: int) -> CInt: ...


@external
def PyTraceMalloc_Untrack(domain: CInt, address: int) -> CInt: ...


@external
def PyTuple_GetItem(items: Object, index: int) -> Object: ...


@external
def PyTuple_SetItem(items: Object, index: int, value: Object) -> CInt: ...


@external
def PyType_GenericAlloc(type: Object, items: int) -> Object: ...


@external
def PyType_GetFlags(type: Object) -> int: ...


@external
def pthread_self() -> int: ...


@external
def pthread_create(thread: int, attributes: int, main: int, argument: int) -> CInt: ...


@external
def sem_post(semaphore: int) -> CInt: ...


@external
def sem_trywait(semaphore: int) -> CInt: ...


@external
def sem_timedwait(semaphore: int, deadline: int) -> CInt: ...


@external
def usleep(microseconds: CInt) -> CInt: ...


@external
def syscall(number: int, first: int, second: int, third: int, fourth: int) -> int: ...


@external
def statx(fd: CInt, path: int, flags: CInt, mask: CInt, status: int) -> CInt: ...


@external
def clock_gettime(clock: CInt, time: int) -> CInt: ...


@external
def Py_AddPendingCall(function: int, argument: Object) -> CInt: ...


@external
def Py_IsInitialized() -> CInt: ...


@external
def PyDict_DelItem(items: Object, key: Object) -> CInt: ...


@external
def PyDict_GetItem(items: Object, key: Object) -> Object: ...


@external
def PyDict_SetItem(items: Object, key: Object, value: Object) -> CInt: ...


@external
def PyErr_Fetch(kind: int, value: int, traceback: int) -> None: ...


@external
def PyErr_NormalizeException(kind: int, value: int, traceback: int) -> None: ...


@external
def PyErr_Restore(kind: Object, value: Object, traceback: Object) -> None: ...


@external
def PyErr_SetObject(kind: Object, value: Object) -> None: ...


@external
def PyErr_WriteUnraisable(where: Object) -> None: ...


@external
def PyGILState_Ensure() -> CInt: ...


@external
def PyGILState_Release(state: CInt) -> None: ...


@external
def PyObject_GetAttr(value: Object, name: Object) -> Object: ...


@external
def PyObject_VectorcallMethod(name: Object, arguments: int, count: int, names: Object) -> Object: ...


@external
def PyType_IsSubtype(kind: Object, base: Object) -> CInt: ...


@external
def PyBuffer_FillInfo(
    view: PyBuffer, exporter: Object, address: int, nbytes: int, readonly: CInt, flags: CInt
) -> CInt: ...


@external
def PyContextVar_Get(variable: Object, default: Object, value: int) -> CInt: ...


@external
def PyObject_RichCompareBool(first: Object, second: Object, comparison: CInt) -> CInt: ...


@external
def PyTuple_Size(items: Object) -> int: ...


@external
def PyTuple_New(length: int) -> Object: ...


@external
def PyErr_CheckSignals() -> CInt: ...


@external
def PyGILState_Check() -> CInt: ...


@external
def PyEval_SaveThread() -> int: ...


@external
def PyEval_RestoreThread(state: int) -> None: ...


@external
def PyErr_ExceptionMatches(kinds: Object) -> CInt: ...


@external
def PyLong_AsSsize_t(value: Object) -> int: ...


@external
def pthread_getspecific(key: CInt) -> int: ...


@external
def pthread_setspecific(key: CInt, value: int) -> CInt: ...


@external
def PyFloat_FromDouble(value: float) -> Object: ...


@external
def PyDict_Size(items: Object) -> int: ...


@external
def PySet_Contains(items: Object, value: Object) -> CInt: ...


@external
def PyWeakref_NewRef(value: Object, callback: Object) -> Object: ...


@external
def PyException_SetTraceback(error: Object, traceback: Object) -> CInt: ...
