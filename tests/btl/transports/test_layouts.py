"""The ctypes declarations, against the libraries' own headers."""

import ctypes
import re

import pytest

from btl._transports import ucx, verbs
from btl._transports.ofi import abi
from support import need_program, run

HEADERS = {
    abi: ["rdma/fabric.h", "rdma/fi_domain.h", "rdma/fi_endpoint.h", "rdma/fi_cm.h", "rdma/fi_rma.h"],
    ucx: ["ucp/api/ucp.h"],
    verbs: ["infiniband/verbs.h"],
}
# The library allocates these, so their last fields may be left out.
PARTIAL = re.compile(r"fid_\w+|fi_ops\w*|fi_info|fi_(ep|domain|fabric)_attr|ibv_(context|mr|pd)")
GROWN = ("fi_cq_err_entry",)  # We allocate these, with room for what later versions have added.


def claims(module):
    for name, value in vars(module).items():
        if re.match(r"(FI|UCP|UCS|IBV)_", name):
            yield f"{name} == {value}LL"
        elif isinstance(value, type) and issubclass(value, ctypes.Structure):
            relation = ">=" if PARTIAL.fullmatch(name) else "<=" if name in GROWN else "=="
            yield f"sizeof(struct {name}) {relation} {ctypes.sizeof(value)}"
            for field, *_ in value._fields_:
                if not field.startswith("_"):
                    yield f"offsetof(struct {name}, {field}) == {getattr(value, field).offset}"
                    yield f"sizeof(((struct {name} *)0)->{field}) == {getattr(value, field).size}"
    if module is ucx:
        yield f"sizeof(ucs_status_t) == {ctypes.sizeof(ucx._status)}"


@pytest.mark.parametrize("module", HEADERS, ids=["ofi", "ucx", "verbs"])
def test_every_constant_offset_and_size(module):
    compiler = [need_program("cc"), "-fsyntax-only", "-xc", "-"]
    includes = "".join(f"#include <{header}>\n" for header in ["stddef.h", *HEADERS[module]])
    checks = [f'_Static_assert({claim}, "{claim}");\n' for claim in claims(module)]
    result = run(compiler, input=includes + "".join(checks))
    if "No such file" in result.stderr:
        pytest.skip(f"{HEADERS[module][0]} is not installed")
    assert len(checks) > 30 and result.returncode == 0, result.stderr
