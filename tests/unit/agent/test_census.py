"""The census by itself: a second copy of a script's objects stands for the next attempt."""

import gc
import re
import sys
import types
import weakref
from contextlib import closing

import pytest

from tests import harness
from tests.hidden_state_scripts import HEAD, TYPES, UNRESTORABLE

FIXTURE = harness.ROOT / "tests/fixtures/state-format-1.zip"


class Attempt:
    """A script that defines `step()`, and perhaps `start_up()`."""

    def __init__(self, text, folder):
        from safelaunch.agent.state import volatile
        from safelaunch.agent.state.census import Census
        from safelaunch.agent.state.changes import Baseline

        self.path = folder / "state.zip"
        self.script = sys.modules["script"] = types.ModuleType("script")
        self.script.__file__ = str(folder / "script.py")
        text = HEAD.replace("import hiding\n", "").replace(", transformers", "") + text
        (folder / "script.py").write_text(text)
        volatile._source_of.cache_clear()
        exec(compile(text, self.script.__file__, "exec"), vars(self.script))
        before = Census(self.scope()).let_go()
        getattr(self.script, "start_up", int)()
        self.baseline = Baseline.take(self.scope(), before)

    def scope(self):
        from safelaunch.agent.state.census import Scope
        from safelaunch.agent.state.slots import variables

        return Scope([variables(vars(self.script))])

    def steps(self, count=3):
        return [self.script.step() for _ in range(count)]

    def save(self):
        from safelaunch.agent.state import file
        from safelaunch.agent.state.changes import Differences

        found = Differences(self.baseline, self.scope())
        file.write(self.path, {}, {"training": file.Part(found.changes, found.table)})
        return [change.name for change in found.changes]

    def restore(self, path=None, **options):
        from safelaunch.agent.state.file import StateFile
        from safelaunch.agent.state.restore import Outcome, Restorer

        with closing(StateFile(path or self.path)) as saved:
            outcome = Outcome()
            Restorer(self.baseline, self.scope(), saved.saved("training"), outcome).run(**options)
        return "; ".join(outcome.reasons())


@pytest.fixture
def resumed(tmp_path):
    def resume(text, **options):
        """The next attempt, what it says, and what the first one's next steps gave."""
        first = Attempt(text, tmp_path)
        first.steps()
        first.save()
        expected = first.steps()
        second = Attempt(text, tmp_path)
        return second, second.restore(**options), expected

    yield resume
    sys.modules.pop("script", None)


def holding(kind, name="box.kept"):
    start, change, read = (re.sub(r"\bS\b", name, each) for each in TYPES[kind])
    step = f"def step():\n    {change}\n    return float({read})\n"
    return f"box = types.SimpleNamespace(kept={start})\n{step}"


@pytest.mark.parametrize("kind", [each for each in TYPES if each not in UNRESTORABLE])
def test_each_type_comes_back_twice(resumed, tmp_path, kind):
    second, said, expected = resumed(holding(kind))
    assert (said, second.steps()) == ("", expected)
    second.save()
    expected = second.steps()
    third = Attempt(holding(kind), tmp_path)
    assert (third.restore(), third.steps()) == ("", expected)


@pytest.mark.parametrize("kind", UNRESTORABLE)
def test_what_cannot_come_back_is_named(resumed, kind):
    assert resumed(holding(kind))[1] == "`box.kept` changed and was not restored"


def test_what_shared_an_object_shares_it_again(resumed):
    second, said, expected = resumed("""
weight, a, b = torch.ones(4), None, None
def step():
    global a, b
    if a is None:
        a = b = dict(view=weight[1:3], steps=[])
        a["self"] = a
    a["steps"].append(1)
    a["view"] += 1
    return len(b["self"]["steps"]), weight.tolist()
""")
    assert (said, second.steps()) == ("", expected)


def test_a_rebound_name_leaves_its_old_value_alone(resumed):
    second, said, expected = resumed("""
initial = best = [0]
def step():
    global best
    best = [best[0] + 1]
    return initial[0], best[0]
""")
    assert (said, second.steps()) == ("", expected)


@pytest.mark.parametrize(
    "action", ["layer._forward_hooks.clear()", "layer._forward_hooks = collections.OrderedDict()"]
)
def test_a_module_whose_last_hook_was_removed_keeps_its_empty_table(resumed, action):
    second, said, expected = resumed(f"""
import collections
layer = torch.nn.Identity()
layer.register_forward_hook(lambda *values: values[2] + 1)
def step():
    result = layer(1)
    {action}
    return result
""")
    assert (said, second.steps()) == ("", expected)


def test_no_flag_comes_back_without_the_hook_that_it_guards(resumed):
    second, said, expected = resumed("""
layer, done, mean = torch.nn.Identity(), False, 0.5
def step():
    global done, mean
    mean *= 0.5
    if not done:
        layer.register_forward_hook(lambda *values: values[2] + 1)
        done = True
    return layer(mean)
""")
    assert second.steps() == expected
    assert said.startswith(
        "`layer._forward_hooks` changed and was not restored; `done` was not put"
    )


@pytest.mark.parametrize(
    "action",
    [
        "weight.register_hook(torch.neg)",
        "handles.append(layer.register_forward_hook(double))",
        "layer.scale /= 2; layer.log = open(os.devnull); layer.log.close()",
    ],
)
def test_a_block_that_runs_once_runs_again_if_part_of_it_is_lost(resumed, action):
    second, said, expected = resumed(f"""
layer, weight, handles, done = torch.nn.Identity(), torch.ones((), requires_grad=True), [], False
layer.scale = 1.0
double = lambda *values: values[2] * 2
def step():
    global done
    if not done:
        {action}
        done = True
    return torch.autograd.grad(layer(weight) * layer.scale, weight)[0].item(), len(handles)
""")
    assert second.steps() == expected
    assert "not put back" in said


def test_a_pointer_that_has_moved_since_the_start_misleads_nothing(tmp_path):
    text = """
task, _ = tasks = [random.Random(1), random.Random(2)]
step = lambda: [each.random() for each in tasks]
"""
    first = Attempt(text, tmp_path)
    first.steps()
    first.save()
    second = Attempt(text, tmp_path)
    second.script.task = second.script.tasks[1]
    second.restore()
    assert second.steps() == first.steps()


@pytest.mark.parametrize(
    "first, reading",
    [
        ("float('inf')", "time.time() + 3600"),
        ("None", "datetime.datetime.now() + datetime.timedelta(hours=1)"),
        ("-1", "time.monotonic() + 3600"),
    ],
)
def test_a_deadline_is_set_anew(resumed, first, reading):
    second, said, expected = resumed(f"""
import datetime
deadline, is_set = {first}, False
def step():
    global deadline, is_set
    if not is_set:
        deadline, is_set = {reading}, True
    return deadline
""")
    assert (said, second.script.is_set) == ("", False)
    assert second.steps(1)[0] > expected[0]


def test_a_tensor_can_still_be_resized(tmp_path):
    attempt = Attempt("kept = torch.ones(2)\nstep = lambda: kept.resize_(2 * len(kept))", tmp_path)
    attempt.steps(1)
    attempt.save()
    assert len(attempt.steps(1)[0]) == 8


def test_a_teacher_that_start_up_loads_is_checked_and_not_saved(resumed, tmp_path):
    text = "step = int\ndef start_up():\n    global teacher\n    teacher = torch.{}(1 << 20)"
    assert resumed(text.format("ones"))[1] == ""
    assert (tmp_path / "state.zip").stat().st_size < 10_000
    assert "`teacher` changed and was not restored" in resumed(text.format("rand"))[1]


def test_clocks_pids_and_temporary_folders_stay_this_attempts(resumed, tmp_path):
    second, said, _ = resumed(f"""
box = types.SimpleNamespace(last=None, steps=0, file=None, is_open=False, deadline=None)
def start_up():
    box.wall, box.start = eval("time.time()"), time.perf_counter()
    box.stop_at = box.start + 3600
    box.pid, box.folder = os.getpid() + random.randrange(1 << 30), tempfile.mkdtemp()
    os.rmdir(box.folder)
    os.environ["AT_START"] = repr([box.wall, box.start, box.stop_at, box.pid, box.folder])
def step():
    if box.steps:
        assert box.last <= time.monotonic()
    if not box.is_open:
        box.file, box.is_open = open({str(tmp_path / "log")!r}, "a"), True
        box.file.close()
    box.last, box.steps = time.monotonic(), box.steps + box.file.closed
    now = repr([box.wall, box.start, box.stop_at, box.pid, box.folder])
    return box.steps, now == os.environ["AT_START"]
""")
    assert (said, second.steps(1)) == ("", [(4, True)])


def test_what_start_up_works_out_follows_changed_settings(resumed):
    text = """
def start_up():
    global total
    total = int(os.environ.setdefault("TOTAL", "1"))
    os.environ["TOTAL"] += "0"
step = lambda: total
"""
    second, said, expected = resumed(text)
    assert (said, second.steps()) == ("", expected)
    second, said, expected = resumed(text, settings_changed=True)
    assert second.steps() != expected
    assert "`total` was not put back" in said


def test_it_runs_none_of_the_scripts_code_and_keeps_nothing_alive(tmp_path):
    attempt = Attempt(
        """
calls = []
class Watchful(dict):
    def __getattribute__(self, name):
        calls.append(name)
        return super().__getattribute__(name)
    __iter__ = __len__ = __eq__ = __repr__ = __hash__ = None
    __class__ = property(lambda self: calls.append("class"))
watched, big = Watchful(a=1), torch.zeros(10)
def step():
    dict.__setitem__(watched, "b", Watchful(c=2))
""",
        tmp_path,
    )
    attempt.steps()
    assert attempt.save() == ["watched"]
    assert attempt.script.calls == []
    gc.collect()
    reference = weakref.ref(vars(attempt.script).pop("big"))
    assert reference() is None


def test_a_large_container_is_judged_by_a_sample_and_named_if_too_large_to_save(resumed):
    text = "rows = [{'n': n} for n in range(250_000)]\ndef step():\n    "
    assert resumed(text + "pass")[1] == ""
    assert "`rows` changed and was not restored, since that" in resumed(text + "rows.pop()")[1]


def test_only_what_has_grown_is_left_out_for_memory():
    from safelaunch.agent.state.changes import Change, leave_out_growth

    def change(size_bytes, is_growing):
        return Change([" x"], "list", "", 1, [], size_bytes=size_bytes, is_growing=is_growing)

    changes = [change(900, False), change(500, True), change(60, True), change(50, True)]
    leave_out_growth(changes, None)
    assert not any(each.loss for each in changes)
    leave_out_growth(changes, 100)
    assert [each.loss for each in changes] == [None, "growth", "growth", None]


def all_types():
    kinds = [each for each in TYPES if each not in UNRESTORABLE]
    parts = (holding(x, f"box{n}.kept").replace("box =", f"box{n} =") for n, x in enumerate(kinds))
    text = "".join(x.replace("def step", f"def step{n}") for n, x in enumerate(parts))
    return text + f"step = lambda: [globals()[f'step{{n}}']() for n in range({len(kinds)})]\n"


def test_a_file_in_format_1_opens(tmp_path):
    """It was saved after three steps of `all_types()`."""
    undisturbed = Attempt(all_types(), tmp_path).steps(6)
    second = Attempt(all_types(), tmp_path)
    assert (second.restore(FIXTURE), second.steps()) == ("", undisturbed[3:])


def test_a_later_census_shares_what_has_not_changed():
    import torch

    from safelaunch.agent.state.census import Census, Scope

    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20)))
    scope = Scope([{" model": model}])
    first = Census(scope)
    model[7].in_features = 3
    later = Census(scope, first)
    new = [node.path for identity, node in later.nodes.items() if node is not first.nodes[identity]]
    assert {tuple(path[:3]) for path in new} == {(" model", "._modules", "['7']")}
