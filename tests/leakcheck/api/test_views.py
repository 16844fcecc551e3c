"""Views that outlive their block."""

import json

import numpy
import pytest

import leakcheck
import mpool
from support import run_python

KEEPS_VIEWS = """
    import mpool
    rt = mpool.Runtime()
    kept = []
    for _ in range(5):
        with rt.alloc(4096) as block:
            kept.append(view := block.array())
"""


def tensor_of(block):
    torch = pytest.importorskip("torch")
    return torch.frombuffer(block.view(), dtype=torch.bfloat16)[3:]


VIEWS = {
    "array": lambda block: block.array("float32")[5:],
    "subclass": lambda block: block.array().view(numpy.recarray),
    "memoryview": lambda block: block.view(),
    "read-only strided memoryview": lambda block: block.view().toreadonly()[1::2],
    "tensor": tensor_of,
    "array of a tensor": lambda block: (
        tensor_of(block).view(dtype=pytest.importorskip("torch").int16).numpy()
    ),
}


@pytest.fixture(params=[False, True], ids=["plain", "checking"])
def rt(request):
    with mpool.Runtime("mlock", checking=request.param) as runtime:
        yield runtime


def summary(report):
    return [(warning.kind, warning.nbytes, warning.blocks) for warning in report.warnings]


def ours(report):
    return [warning for warning in report.warnings if warning.stack[0].file == __file__]


@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
def test_a_warning_has_the_bytes_the_line_and_the_holder(rt, view_of):
    kept = []
    with pytest.raises(leakcheck.LeakError) as raised, leakcheck.check(fail_on_warnings=True):
        for _ in range(3):
            with rt.alloc(1000) as block:
                kept.append(view_of(block))
    assert summary(raised.value.report) == [("view-outlives-block", 3000, 3)]
    (warning,) = raised.value.report.warnings
    with open(__file__) as source:
        assert "rt.alloc(1000)" in source.readlines()[warning.stack[0].line - 1]
    assert sorted(holder.split()[-1] for holder in warning.holders) == ["kept[0]", "kept[2]"]
    assert ours(leakcheck.snapshot())[0].nbytes == 3000
    del kept[1:]
    assert ours(leakcheck.snapshot())[0].nbytes == 1000
    report = rt.finalize()
    assert (report.ok, summary(report)) == (True, [("view-outlives-block", 1000, 1)])
    assert not ours(leakcheck.snapshot())


def test_check_prints_a_warning_only_about_its_own_blocks(rt, capsys):
    with rt.alloc(100) as block:
        earlier = block.array()
    with leakcheck.check(), rt.alloc(200) as block:
        later = block.array()
    text = capsys.readouterr().err
    assert "200 bytes in 1 blocks" in text and "> later" in text and "earlier" not in text
    del earlier, later


def test_a_released_memoryview_is_not_named_as_the_holder(rt):
    with rt.alloc(100) as block:
        kept = [block.view(), block.view()]
    kept[0].release()
    (warning,) = ours(leakcheck.snapshot())
    assert [holder.split()[-1] for holder in warning.holders] == ["kept[1]"]


def test_other_claims_on_a_freed_block_are_no_warning(rt):
    with leakcheck.check(fail_on_warnings=True):
        aside = rt.alloc(100)
        view = aside.array()
        aside.set_aside()
        del view
        with rt.alloc(200) as block:
            cycle = [block.array()]
            cycle.append(cycle)
        del cycle
    aside.return_to_pool()
    assert summary(rt.finalize()) == []


def test_a_librarys_exit_stays_quiet():
    result = run_python(KEEPS_VIEWS)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_command_warns_once_and_names_more_than_the_loops_variable(project):
    result = project.gate(KEEPS_VIEWS, "--json-file=a.json")
    (warning,) = json.loads(project.read("a.json"))["warning_records"]
    assert (result.returncode, warning["nbytes"], warning["stack"][0]["line"]) == (0, 5 * 4096, 5)
    assert sorted(warning["holders"]) == ["__main__.kept[0]", "__main__.view"]
    assert "No leak of registered memory" not in result.stderr
    assert project.gate(KEEPS_VIEWS, "--fail-on-warnings=yes").returncode == 23
