import pytest

import btl
from btl._core import registry
from support import run_python

FABRICS = ["ofi", "ucx", "verbs"]


def selected(spec):
    return [component.name for component in btl.select(spec)]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "their_transports.py").write_text(
        "import btl\nclass Card(btl.Component):\n    name = 'card'\n"
    )
    info = tmp_path / "theirs-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[btl.components]\ncard = their_transports:Card\nalias = their_transports:Card\n"
        "broken = no_such_module:Card\nwrong = builtins:dict\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_shared", {})


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ("mlock,uring", ["mlock", "uring"]),
        (" uring ,\tmlock, \r\n", ["uring", "mlock"]),
        (" ^ uring", ["mlock", *FABRICS]),
        ("^", ["uring", "mlock", *FABRICS]),
        ("^uring,mlock,ofi,ucx,verbs", []),
        ([], []),
        ([btl.Simulated("openib"), "mlock"], ["openib", "mlock"]),
        (btl.Simulated("openib"), ["openib"]),
    ],
)
def test_selection(spec, names):
    assert selected(spec) == names
    assert registry.is_optional(spec) == ("^" in str(spec))


@pytest.mark.parametrize(
    ("spec", "kind", "message"),
    [
        ("urnig", btl.UnavailableError, "Did you mean 'uring'"),
        ("^MLOCK", btl.UnavailableError, "Did you mean 'mlock'"),
        ("simulated", btl.UnavailableError, "no transport named"),
        ("uring,^mlock", ValueError, "goes once"),
        ("^uring,^mlock", ValueError, "goes once"),
        (["^uring"], ValueError, "goes once"),
        ("uring,uring", ValueError, "twice"),
        (["uring", btl.Simulated("uring")], ValueError, "twice"),
        ([3], TypeError, "not 3"),
        ("./missing.so.1", btl.UnavailableError, "No such file"),
    ],
)
def test_a_bad_selection_names_the_cause(spec, kind, message):
    with pytest.raises(kind, match=message):
        btl.select(spec)


def test_a_path_selects_one_shared_library(openib_library):
    assert selected(f"mlock, {openib_library}") == ["mlock", "openib"]
    assert btl.select([openib_library]) == btl.select(str(openib_library))


def test_entry_points_are_found_and_broken_ones_explained(installed):
    assert btl.names() == ["uring", "mlock", *FABRICS, "cuda", "alias", "broken", "card", "wrong"]
    assert btl.find("card") is btl.find("card")
    assert selected("^uring") == ["mlock", *FABRICS, "card"]
    for name, reason in ("broken", "No module named"), ("wrong", "gave a dict"), ("alias", "calls itself"):
        with pytest.raises(btl.UnavailableError, match=reason):
            btl.find(name)


def test_a_forked_child_finds_fresh_components():
    result = run_python("""
        import btl, os
        parents = btl.find("uring")
        if os.fork() == 0:
            os._exit(btl.find("uring") is parents)
        assert os.wait()[1] == 0 and btl.find("uring") is parents
    """)
    assert result.returncode == 0, result.stderr
