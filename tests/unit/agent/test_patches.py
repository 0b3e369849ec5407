"""The patch registry: a patch that does not fit costs its feature and one line, and no more."""

import ast
import graphlib
import importlib
import signal
import socket
import sys
from pathlib import Path

import pytest

from safelaunch.agent import features, hooks, patches
from safelaunch.agent.features import Feature, best_effort, is_off
from safelaunch.agent.link import link
from safelaunch.protocol import Proceed
from tests import harness
from tests.e2e.support import DIRECT

AGENT = Path(hooks.__file__).parent
SOURCES = {path: ast.parse(path.read_text()) for path in AGENT.rglob("*.py")}
FITS = "def save(value, path): return 'plain'"


@pytest.fixture
def said(monkeypatch):
    lines = []
    ours, theirs = socket.socketpair()
    with ours, theirs:
        monkeypatch.setattr(link, "_socket", ours)
        monkeypatch.setattr(link, "notice", lines.append)
        yield lines


@pytest.fixture
def library(tmp_path, monkeypatch, said):
    """Makes version 2.0 of a library, in which one feature patches `early` and then `late`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(patches, "PATCHES", [])
    monkeypatch.setattr(hooks, "_watcher", hooks._ImportWatcher())
    monkeypatch.setattr(hooks, "function_of", lambda _: lambda *_: "patched")

    def make(late_source, **options):
        (folder := tmp_path / "lib").mkdir()
        (folder / "__init__.py").write_text("__version__ = '2.0.1'")
        (folder / "early.py").write_text(FITS)
        if late_source is not None:
            (folder / "late.py").write_text(late_source)
        patches.Patch(Feature.WANDB, "", "lib.early", "save", wrapper="any")
        patches.Patch(Feature.WANDB, "", "lib.late", "save", "_ path", wrapper="any", **options)
        hooks.install(patches.PATCHES)
        early = importlib.import_module("lib.early")
        if late_source is not None:
            importlib.import_module("lib.late")
        return early

    yield make
    features.switched_off.clear()
    for name in ("lib", "lib.early", "lib.late"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (FITS, {}),
        ("def save(renamed, path): pass", {}),
        ("def save(*args, **kwargs): pass", {}),
        ("def write(value, path): pass", {"otherwise": "write"}),
        ("", {"since": (2, 1)}),
        (None, {"since": (2, 1)}),
    ],
)
def test_a_declared_difference_costs_nothing(library, said, source, options):
    assert library(source, **options).save(1, 2) == "patched"
    assert said == []


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("def write(value, path): pass", {}),
        ("def save(path, value): pass", {}),
        ("def save(value): pass", {}),
        ("def save(value, path, more): pass", {}),
        ("", {"otherwise": "write"}),
        ("", {"since": (2, 0)}),
        (None, {}),
    ],
)
def test_any_other_switches_the_whole_feature_off_in_one_line(library, said, source, options):
    assert library(source, **options).save(1, 2) == "plain"
    (line,) = said
    assert line.startswith("going on without continuing the W&B run: lib.late.save does not fit: ")
    assert is_off(Feature.WANDB)


@pytest.mark.parametrize("source", ["start = print", "def init(name): print('trained')"])
def test_the_job_goes_on_without_the_feature(tmp_path, source):
    (tmp_path / "wandb.py").write_text(source)
    script = "import wandb; getattr(wandb, 'init', print)('trained')"
    run = harness.safelaunch([*DIRECT, "-c", script], tmp_path)
    assert (run.status, run.stdout) == (0, "trained\n")
    assert run.said.count("going on without") == 1
    assert "going on without continuing the W&B run: wandb.init does not fit" in run.said


def test_every_wrapper_exists():
    for patch in patches.PATCHES:
        assert not (patch.wrapper or patch.run) or callable(hooks.function_of(patch))


@pytest.mark.parametrize(
    ("feature", "stored"),
    [
        (Feature.EMERGENCY_CHECKPOINTS, "without:rescue checkpoints"),
        (Feature.END_STATE, "without:checkpoints of the end state"),
        (Feature.LOW_MEMORY_RESUMES, "without:light resumes"),
        (Feature.ZERO_INIT, "without:an early zero.Init"),
    ],
)
def test_the_spellings_in_old_journals_still_switch_features_off(monkeypatch, feature, stored):
    monkeypatch.setattr(link, "adjustments", {stored: 1})
    assert [each for each in Feature if is_off(each)] == [feature]


def test_what_a_signal_handler_raises_during_a_request_reaches_the_script(said):
    def interrupt(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(TimeoutError), best_effort("an answer"):
            link.ask(Proceed(), Proceed)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert said == []


def _changed_objects(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield ast.unparse(node.value)
        elif isinstance(node, ast.Call):
            words = [ast.unparse(each) for each in (node.func, *node.args)]
            yield from (words[i + 1] for i, x in enumerate(words) if x in ("setattr", "delattr"))


def test_no_module_patches_a_library_outside_the_registry():
    ours = {"self", "self.slot", "slot", "link.slot", "tracker", "call", "notes", "stand_in"}
    ours |= {"change", "found", "node", "parts[TRAINING]", "state"}
    ours |= {"self._doubts", "self._source", "self._state", "self.safety"}
    ours |= {"draft.position", "entered", "entry", "keeper", "link", "note", "note.source"}
    ours |= {
        "self._files",
        "loop",
        "self._iterators[key]",
        "self.fit",
        "loop.fit",
        "self.keeper",
        "self._keeper",
        "self._result",
    }
    # Instances whose data we change, as a script might.
    instances = {
        *("arguments", "control", "project", "trainer", "trainer.state", "callback", "owner"),
        *("child", "fetcher", "loader", "zero", "moment", "source", "target", "tensor"),
        *("iterator", "iterator._dataset_fetcher", "self._trainer"),
        *("accelerator", "each", "outermost", "stack[call.depth]", "container"),
        *("mallinfo", "_libc.mmap", "_libc.munmap", "weakref.finalize(buffer, _unmap, region)"),
    }
    for path, tree in SOURCES.items():
        if path.name != "hooks.py":
            assert set(_changed_objects(tree)) - ours - instances == set(), path
            assert "hooks._" not in path.read_text(), path
        if path.name != "patches.py":
            assert "Patch(" not in path.read_text(), path


def test_the_agent_has_no_import_cycle():
    def name_of(path):
        parts = path.relative_to(AGENT.parents[1]).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    graph = {name_of(path): set() for path in SOURCES}
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                submodule = f"{node.module}.{alias.name}"
                graph[name_of(path)].add(submodule if submodule in graph else node.module)
    graphlib.TopologicalSorter(graph).prepare()
