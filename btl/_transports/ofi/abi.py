"""libfabric's headers, for ctypes. Most of its calls are inline, so they go through each object's table.

Structures have their C names. Those that the library allocates stop at the last field used, and a field that
starts with an underscore stands for several that are not.
"""

import ctypes
import errno
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p

from btl._core.errors import TransportError, from_errno
from btl._transports.common.system_library import SystemLibrary

# Later libraries keep these layouts for a caller that names this version. For one that names an earlier version, the
# first two generations of EFA emulate RDMA with messages.
_API_VERSION = (1 << 16) | 18
# The providers' own flag for a region that must not come from their cache. It is in no public header.
OFI_MR_NOCACHE = 1 << 60

FI_RMA, FI_READ, FI_WRITE, FI_RECV, FI_SEND = 1 << 2, 1 << 8, 1 << 9, 1 << 10, 1 << 11
FI_REMOTE_READ, FI_REMOTE_WRITE = 1 << 12, 1 << 13
FI_COMPLETION, FI_DELIVERY_COMPLETE = 1 << 24, 1 << 28
FI_PROV_ATTR_ONLY = 1 << 54
FI_CONTEXT, FI_CONTEXT2 = 1 << 59, 1 << 52
FI_MR_BASIC, FI_MR_LOCAL, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY = 1, 4, 16, 32, 64
FI_MR_RAW, FI_MR_ENDPOINT = 8, 512
FI_EP_RDM = 3
FI_THREAD_SAFE = 1
FI_PROGRESS_AUTO = 1
FI_SOCKADDR_IN6 = 3
FI_CLASS_DOMAIN = 2
FI_GETWAIT, FI_ENABLE = 5, 6
FI_WAIT_NONE, FI_WAIT_FD = 0, 3
FI_CQ_FORMAT_CONTEXT = 1
FI_EAVAIL, FI_ENOKEY = 259, 266

_out = POINTER(c_void_p)
_open = CFUNCTYPE(c_int, c_void_p, c_void_p, _out, c_void_p)  # (parent, attributes, result, context)


class fi_ep_attr(ctypes.Structure):
    _fields_ = (("type", c_int), ("_protocol", c_uint32 * 2), ("max_msg_size", c_size_t))


class fi_domain_attr(ctypes.Structure):
    _fields_ = (
        ("domain", c_void_p),
        ("name", c_char_p),
        ("threading", c_int),
        ("control_progress", c_int),
        ("data_progress", c_int),
        ("resource_mgmt", c_int),
        ("av_type", c_int),
        ("mr_mode", c_int),
        ("mr_key_size", c_size_t),
    )


class fi_fabric_attr(ctypes.Structure):
    _fields_ = (("fabric", c_void_p), ("name", c_char_p), ("prov_name", c_char_p))


class fi_info(ctypes.Structure):
    _fields_ = (
        ("next", c_void_p),
        ("caps", c_uint64),
        ("mode", c_uint64),
        ("addr_format", c_uint32),
        ("_addresses_and_queues", c_void_p * 7),
        ("ep_attr", POINTER(fi_ep_attr)),
        ("domain_attr", POINTER(fi_domain_attr)),
        ("fabric_attr", POINTER(fi_fabric_attr)),
    )


class fi_av_attr(ctypes.Structure):
    _fields_ = (("type", c_int), ("rx_ctx_bits", c_int), ("count", c_size_t), ("_sharing", c_void_p * 4))


class fi_cq_attr(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("flags", c_uint64),
        ("format", c_int),
        ("wait_obj", c_int),
        ("_waiting", c_void_p * 2),
    )


class fi_cq_err_entry(ctypes.Structure):
    _fields_ = (
        ("op_context", c_void_p),
        ("_message", c_uint64 * 6),
        ("err", c_int),
        ("prov_errno", c_int),
        ("_details", c_void_p * 3),  # The last came with 1.20, which an adopted domain may have asked for.
    )


class fi_context2(ctypes.Structure):
    _fields_ = (("internal", c_void_p * 8),)


class iovec(ctypes.Structure):
    _fields_ = (("iov_base", c_void_p), ("iov_len", c_size_t))


class fi_rma_iov(ctypes.Structure):
    _fields_ = (("addr", c_uint64), ("len", c_size_t), ("key", c_uint64))


class fi_msg_rma(ctypes.Structure):
    _fields_ = (
        ("msg_iov", POINTER(iovec)),
        ("desc", POINTER(c_void_p)),
        ("iov_count", c_size_t),
        ("addr", c_uint64),
        ("rma_iov", POINTER(fi_rma_iov)),
        ("rma_iov_count", c_size_t),
        ("context", c_void_p),
        ("data", c_uint64),
    )


class fi_ops(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("close", CFUNCTYPE(c_int, c_void_p)),
        ("bind", CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint64)),
        ("control", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)),
    )


class fi_ops_fabric(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("domain", _open),
        ("_others", c_void_p * 3),
        ("trywait", CFUNCTYPE(c_int, c_void_p, _out, c_int)),
    )


class fi_ops_domain(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("av_open", _open), ("cq_open", _open), ("endpoint", _open))


class fi_ops_mr(ctypes.Structure):
    # (domain, address, length, access, offset, requested key, flags, result, context)
    _fields_ = (
        ("size", c_size_t),
        ("reg", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, *[c_uint64] * 4, _out, c_void_p)),
    )


class fi_ops_av(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("insert", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, POINTER(c_uint64), c_uint64, c_void_p)),
    )


class fi_ops_cq(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("read", CFUNCTYPE(c_ssize_t, c_void_p, c_void_p, c_size_t)),
        ("readfrom", c_void_p),
        ("readerr", CFUNCTYPE(c_ssize_t, c_void_p, POINTER(fi_cq_err_entry), c_uint64)),
    )


class fi_ops_cm(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("setname", c_void_p),
        ("getname", CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_size_t))),
    )


_move = CFUNCTYPE(c_ssize_t, c_void_p, POINTER(fi_msg_rma), c_uint64)


class fi_ops_rma(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("_reads", c_void_p * 2),
        ("readmsg", _move),
        ("_writes", c_void_p * 2),
        ("writemsg", _move),
    )


class fid(ctypes.Structure):
    _fields_ = (("fclass", c_size_t), ("context", c_void_p), ("ops", POINTER(fi_ops)))


class fid_fabric(ctypes.Structure):
    _fields_ = (("fid", fid), ("ops", POINTER(fi_ops_fabric)))


class fid_domain(ctypes.Structure):
    _fields_ = (("fid", fid), ("ops", POINTER(fi_ops_domain)), ("mr", POINTER(fi_ops_mr)))


class fid_mr(ctypes.Structure):
    _fields_ = (("fid", fid), ("mem_desc", c_void_p), ("key", c_uint64))


class fid_av(ctypes.Structure):
    _fields_ = (("fid", fid), ("ops", POINTER(fi_ops_av)))


class fid_cq(ctypes.Structure):
    _fields_ = (("fid", fid), ("ops", POINTER(fi_ops_cq)))


class fid_ep(ctypes.Structure):
    _fields_ = (
        ("fid", fid),
        ("ops", c_void_p),
        ("cm", POINTER(fi_ops_cm)),
        ("msg", c_void_p),
        ("rma", POINTER(fi_ops_rma)),
    )


def api_version(library: ctypes.CDLL) -> int:
    return min(int(library.fi_version()), _API_VERSION)


def _start(library: ctypes.CDLL) -> None:
    providers = c_void_p()
    if not library.fi_getinfo(api_version(library), None, None, FI_PROV_ATTR_ONLY, None, providers):
        library.fi_freeinfo(providers)


LIBRARY = SystemLibrary(
    "libfabric.so.1",
    package="libfabric1",
    variable="BTL_OFI_LIBRARY",
    prototypes={
        "fi_getinfo": (c_int, c_uint32, c_char_p, c_char_p, c_uint64, c_void_p, _out),
        "fi_dupinfo": (c_void_p, c_void_p),
        "fi_freeinfo": (None, c_void_p),
        "fi_fabric": (c_int, POINTER(fi_fabric_attr), _out, c_void_p),
        "fi_strerror": (c_char_p, c_int),
        "fi_version": (c_uint32,),
    },
    environment={
        # The PSM libraries take over SIGINT, SIGTERM and the fatal signals as they load.
        "IPATH_NO_BACKTRACE": "1",
        "HFI_NO_BACKTRACE": "1",
        # A second cache below ours would allow every access through each key, and compete for userfaultfd.
        "FI_MR_CACHE_MAX_COUNT": "0",
        "FI_MR_CACHE_MONITOR": "disabled",
    },
    start=_start,
)


def error_from(what: str, status: int, advice: str = "") -> TransportError:
    """Make the error for a libfabric status, which is an errno or, from 256 up, a code of its own."""
    number = abs(status)
    code = f"FI_{errno.errorcode[number]}" if number in errno.errorcode else f"libfabric status {number}"
    reason = LIBRARY.load().fi_strerror(number).decode()
    return from_errno(what, number, advice, reason=f"{reason} ({code})")


def check(status: int, what: str) -> None:
    if status:
        raise error_from(what, status)


def operations(address: int) -> fi_ops:
    """Return the table of the calls that every libfabric object has: close, bind and control."""
    table: fi_ops = fid.from_address(address).ops.contents
    return table


def close(address: int, what: str) -> None:
    check(operations(address).close(address), f"{what} cannot be closed")
