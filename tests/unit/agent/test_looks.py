"""A process's look at what grows in it: what it finds, its bounds, and that it leaves no trace."""

import gc
import itertools
import random
import sys
import types
import weakref

import pytest

from safelaunch.protocol.leaks import Holder
from safelaunch.sizes import MIB

HEAD = """
import collections, functools, io, logging, logging.handlers, queue, numpy, torch
def block(): return torch.empty(1 << 18)
weight = torch.ones(8, 8, requires_grad=True)
"""


class Script:
    """Its `step()` is run between the looks, which are taken from inside a call of its own."""

    def __init__(self, text):
        from safelaunch.agent.leaks import look

        look._earlier_in.cache_clear()
        self.module = sys.modules["script"] = types.ModuleType("script")
        self.module.__file__ = "/project/script.py"
        self.state = types.SimpleNamespace(
            looks=0, oldest_look=0, look_bytes=256 * MIB, wants_sweep=False, target=0
        )
        self._take, self._step = look.take, 0
        text = f"{HEAD}{text}\ndef call(function, *args): return function(*args)"
        exec(compile(text, self.module.__file__, "exec"), vars(self.module))

    def look_after(self, steps):
        for _ in range(steps):
            self.module.step()
        self._step, self.state.looks = self._step + steps, self.state.looks + 1
        return self.module.call(self._take, self.state, self._step, None)

    def holders(self, steps=4):
        *_, grown = (self.look_after(steps) for _ in range(3))
        return [Holder(**each) for each in grown.holders if each["file"] == "script.py"]


@pytest.fixture(autouse=True)
def only_the_scripts_roots(monkeypatch):
    """pytest's own calls lead to the whole session."""
    from safelaunch.agent.leaks import look, tally

    def roots():
        return [[each for each in tally.stack_roots()[0] if each[0] == "script.py"]]

    monkeypatch.setattr(look, "stack_roots", roots)
    yield
    sys.modules.pop("script", None)


@pytest.mark.parametrize(
    "name, text",
    [
        ("kept", "kept = []\ndef step(): kept.append(block())"),
        ("kept", "kept = []\ndef step(): kept.append(block()[0])"),
        ("kept", "kept = []\ndef step(): kept.append(numpy.empty(1 << 20, 'u1')[:1])"),
        ("kept", "kept = {}\ndef step(): kept[len(kept)] = {'a': [bytes(1 << 20)]}"),
        ("kept", "kept = block()\ndef step():\n global kept; kept = torch.cat([kept, block()])"),
        ("kept", "kept = io.BytesIO()\ndef step(): kept.write(bytes(1 << 20))"),
        ("kept", "kept = []\ndef step(): kept.append((block().view(-1, 8) @ weight).sum())"),
        ("kept['b']", "kept = {'a': [block()], 'b': []}\ndef step(): kept['b'].append(block())"),
        ("kept.queue", "kept = queue.Queue()\ndef step(): kept.put(block())"),
        ("kept", "kept = functools.cache(lambda _: block())\ndef step(): kept(object())"),
        ("Log.rows", "class Log: rows = []\ndef step(): Log.rows.append(block())"),
        (
            "Log.rows",
            "class Log:\n def __init__(self): self.rows = []\n"
            "hooks = [Log()]\ndef step(): hooks[0].rows.append(block())",
        ),
        (
            "kept",
            "def make():\n kept = []\n return lambda: kept.append(block())\nstep = make()",
        ),
        (
            "handler.buffer",
            "handler = logging.handlers.BufferingHandler(99)\n"
            "def step(): handler.emit(logging.makeLogRecord({'args': (block(),)}))",
        ),
    ],
)
def test_the_holder_and_its_rate_are_found(name, text):
    (holder,) = Script(text).holders()
    assert (holder.name, holder.bytes_per_step) == (name, pytest.approx(MIB, rel=0.2))


def test_a_long_list_is_judged_by_a_sample():
    script = Script("kept = []\ndef step(): kept.extend(torch.empty(1024) for _ in range(256))")
    (holder,) = script.holders()
    assert (holder.contents, holder.bytes_per_step) == (
        "3,072 tensors",
        pytest.approx(1.125 * MIB, 0.02),
    )


def test_views_of_one_tensor_are_not_each_given_its_size():
    text = "one, kept = [block()], []\ndef step(): kept.extend(one[0][:] for _ in range(300))"
    assert sum(each.bytes_per_step for each in Script(text).holders()) < MIB / 4


@pytest.mark.parametrize(
    "text",
    [
        "one, kept = block(), []\ndef step(): kept.extend([one] * 300 + [one[:]] * 9)",
        "kept = collections.deque(maxlen=3)\ndef step(): kept.append(block())",
        "kept, n = [block()], []\ndef step():\n n.append(1)\n if len(n) == 6: kept.append(block())",
        "kept = []\ndef step(): kept.append(torch.empty(1 << 18, device='meta'))",
    ],
)
def test_what_takes_no_more_host_ram_at_each_look_is_not_blamed(text):
    assert sum(each.bytes_per_step for each in Script(text).holders()) < MIB / 50


def test_a_look_runs_no_code_of_the_scripts_and_draws_no_random_number():
    import torch

    script = Script("""
from torch.utils.checkpoint import checkpoint
calls, kept = [], []
def spy(name): return lambda *args, **kwargs: calls.append(name)
NAMES = "__getattr__ __sizeof__ __len__ __iter__ __reversed__ __bool__ __repr__ items".split()
def spying(base): return type("Spy", (base,), {name: spy(name) for name in NAMES})
spies = [spying(x)(range(999)) for x in (list, set, collections.deque)]
spies += [spying(dict)(a=1), spying(object)()]
class Exports:
    state_dict = load_state_dict = spy("state_dict")
class Watched(torch.Tensor):
    __torch_function__ = classmethod(spy("__torch_function__"))
spies += [Exports(), block().as_subclass(Watched)]
def layer(x):
    calls.append("layer")
    return torch.nn.functional.dropout(x @ weight).tanh()
def step():
    kept.append(checkpoint(layer, torch.ones(8, 8), use_reentrant=False))
    assert calls.pop() == "layer"
""")
    script.look_after(4)
    script.module.step()
    before = torch.get_rng_state(), random.getstate()
    script.look_after(0)
    assert script.module.calls == []
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    script.module.kept[0].sum().backward()
    assert script.module.calls == ["layer"]


def test_a_look_makes_no_node_for_a_view_of_a_weight_that_has_changed():
    import torch

    script = Script("view = weight.t()\ndef step(): weight.detach().add_(1)")
    nodes_made = torch.autograd._get_sequence_nr
    before = nodes_made()
    script.holders()
    assert nodes_made() == before
    assert not script.module.view.is_leaf and nodes_made() > before


def test_a_look_keeps_nothing_alive():
    script = Script("kept = []\ndef step(): kept.append((block().view(-1, 8) @ weight).sum())")
    gc.disable()
    try:
        assert script.holders()[0].has_graphs and not gc.isenabled()
        references = [weakref.ref(each) for each in script.module.kept]
        references.append(
            weakref.ref(script.module.kept[0].grad_fn.next_functions[0][0]._saved_self)
        )
        script.module.kept.clear()
        assert not any(each() is not None for each in references)
    finally:
        gc.enable()


def test_a_look_gives_way_to_a_rescue():
    script = Script("kept = []\ndef step(): kept.append(block())")
    assert script.holders()
    script.state.target = 7
    assert script.look_after(1) is None


@pytest.mark.parametrize("bound", ["time", "memory", "rescue"])
def test_the_walk_ends_at_each_of_its_bounds(bound):
    from safelaunch.agent.leaks.bounds import Bounds
    from safelaunch.agent.leaks.tally import Tally

    chain = None
    for _ in range(5000):
        chain = types.SimpleNamespace(rest=chain)
    checks, pages = itertools.count(), []

    def must_yield():
        pages.append(b"x" * 40 * MIB if bound == "memory" else None)
        return bound == "rescue" and next(checks) > 2

    def walked(bounds):
        return len(Tally([[("", " chain", chain)]], bounds, True)._nodes)

    assert walked(Bounds(60, 1 << 40, bool)) == 5000
    most_bytes = 64 * 1024 if bound == "memory" else 1 << 40
    assert walked(Bounds(0.0005 if bound == "time" else 60, most_bytes, must_yield)) < 2500


def test_the_sweep_finds_what_no_variable_leads_to_or_says_that_it_could_not():
    from safelaunch.agent.leaks.bounds import Bounds
    from safelaunch.agent.leaks.sweep import sweep

    before = sweep(Bounds(60, 1 << 40, bool), False)
    hidden = [{index: bytes(MIB // 10) for index in range(1000)}]  # a dict that is not tracked
    after = sweep(Bounds(60, 1 << 40, bool), False)
    assert after.size_bytes - before.size_bytes == pytest.approx(100 * MIB, rel=0.1)
    assert sweep(Bounds(0, 1 << 40, bool), False) is None
    assert sweep(Bounds(60, sys.getallocatedblocks() * 20, bool), shares_pages=True) is None
    del hidden


def test_the_census_reads_few_of_many_texts_since_workers_share_their_pages(monkeypatch):
    from safelaunch.agent.state import summaries

    counts, sampled = [], summaries.sampled

    def counting(container, count):
        counts.append(len(found := sampled(container, count)))
        return found

    monkeypatch.setattr(summaries, "sampled", counting)
    summaries.Summariser().of([str(each) for each in range(100_000)], 16_384)
    assert 0 < sum(counts) < 2000
