"""What cannot be restored is named, and a script that does not fit takes no step."""

import shutil
import zipfile
from pathlib import Path

import pytest

from tests import harness
from tests.e2e.loops import support
from tests.e2e.loops.support import check_is_exact, launch, script, stopped_at
from tests.e2e.support import in_private_mounts, made, span, steps_in

NAME = ["--run-id=copied"]
RESUME = [*NAME, "--resume"]
START = """
import itertools, os, random, numpy
parts.seed()
model = parts.Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
step = 0
def train(batch):
    global step
    parts.begins(step := step + 1)
    loss = parts.loss_of(model, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    parts.log(loss.item())
def rows(scale=1.0):
    return [torch.randn(2, 8) * scale] * 2
"""
EPOCHS = """
loader = parts.loader(batch_size=int(os.environ.get("BATCH", 2)))
for epoch in range(parts.EPOCHS):
    for batch in loader:
        train(batch)
"""
RESTORED = {
    "generators": """
def windows(draws):
    level = 1.0
    for epoch in itertools.count():
        order = draws.permutation(5)
        for index in order:
            level = 0.9 * level + index
            yield level + epoch
def pairs(values):
    while True:
        yield next(values)
        yield -next(values)
scales = pairs(windows(numpy.random.default_rng(0)))
doubled = (2 * each for each in [*range(100)])
while step < 14:
    train(rows(next(scales) + next(doubled)))
""",
    "built-in iterators": """
names = iter({str(number): number for number in range(50)}.values())
numbers = map(float, reversed(range(50)))
for index, scale in zip(itertools.count(3), sorted(random.random() for _ in range(14))):
    train(rows(scale + index + next(names) + next(numbers)))
""",
    "a stream": """
class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.draws, self.count = random.Random(0), 0
    def __iter__(self):
        for _ in range(10):
            self.count += 1
            yield (torch.full((8,), self.draws.random() + self.count),) * 2
loader = torch.utils.data.DataLoader(Stream(), 2)
for epoch in range(3):
    for batch in loader:
        train(batch)
""",
    "what an epoch's first lines read": """
history = []
def run_epoch(loader):
    for batch in loader:
        train(batch)
for turn in range(3):
    print(f"epoch {turn + 1}", history[-1] if turn else None)
    if turn == 0:
        first, loader = step, parts.loader()
    parts.log(first)
    run_epoch(loader)
    history.append(step)
""",
    "a best model in a folder that is new each time": """
import tempfile
def fit(folder):
    path, best = os.path.join(folder, "best.pt"), 0
    torch.save(model.state_dict(), path)
    for score in (0.9, 0.5, 0.8):
        for _ in range(3):
            train(rows())
        if score > best:
            best = score
            torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
fit(tempfile.mkdtemp(dir="."))
""",
    "files that each epoch begins by replacing": """
import shutil
for epoch in range(2):
    shutil.rmtree("export", ignore_errors=True)
    os.makedirs("export")
    torch.save(model.state_dict(), "export/weights.pt")
    if os.path.exists("last.pt"):
        os.rename("last.pt", f"old-{epoch}.pt")
    torch.save(model.state_dict(), "last.pt")
    for _ in range(5):
        train(rows())
for name in ("export/weights.pt", "last.pt", "old-1.pt"):
    parts.log(parts.digest(torch.load(name).values()))
""",
    "an end by return": """
def fit(last):
    while True:
        train(rows())
        if step == last:
            return step * 2
first = fit(2)
parts.log(first)
fit(14)
""",
    "a loop over optimizers and a late layer": """
others = [torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), optimizer]
average = None
for number in range(1, 15):
    parts.begins(number)
    if number == 2:
        model.layers.append(torch.nn.Linear(8, 8))
        optimizer.add_param_group({"params": model.layers[-1].parameters()})
        model.layers[2].p = 0.1
    parts.loss_of(model, rows()).backward()
    for each in others:
        each.step()
    model.zero_grad()
    average = average or {name: 0 for name in ("first", "last")}
    average["last"] += model.layers[0].weight.sum().item()
    parts.log(average)
""",
}
NAMED = {
    "`values` changed": """
values = numpy.nditer(numpy.arange(100.0))
while step < 8:
    train(rows(float(next(values))))
""",
    "`for line in lines` changed": """
open("numbers", "w").write("1\\n" * 8)
lines = open("numbers")
for line in lines:
    train(rows(float(line)))
""",
    "`has_hook` was not put back": """
has_hook = False
while step < 8:
    if step >= 2 and not has_hook:
        model.register_forward_hook(lambda module, inputs, output: output * 2)
        has_hook = True
    train(rows())
""",
    "lr_lambdas` changed": """
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 0.9**count)
while step < 8:
    if step == 2:
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 0.8**count)
    train(rows())
    schedule.step()
""",
    "what the training wrote to `folder` is gone": """
import tempfile
folder = tempfile.mkdtemp()  # each launch of a test has a TMPDIR of its own
while step < 8:
    train(rows())
    torch.save(model.state_dict(), f"{folder}/{step}.pt")
""",
    "`table` is not what it was": """
table = torch.full((1 << 20,), float(os.path.exists("steps")))
while step < 8:
    train(rows(1 + table[0]))
""",
}


def with_loop(folder, text):
    return script(folder, f"{START}{text}parts.finish(model)\n")


@pytest.mark.parametrize("case", RESTORED)
def test_this_state_is_restored(tmp_path, case):
    check_is_exact(tmp_path, with_loop(tmp_path, RESTORED[case]), (4, 7))


@pytest.mark.parametrize("named", NAMED)
def test_this_state_is_named(tmp_path, named):
    (run,) = stopped_at(tmp_path, with_loop(tmp_path, NAMED[named]), (4,))
    assert "training resumes after step 4: may not be exact" in run.said
    assert named in run.said


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A project whose run was stopped after step 4."""
    folder = tmp_path_factory.mktemp("stopped")
    with_loop(folder, EPOCHS)
    assert launch(folder, ["python", "train.py"], NAME, env={"STOPS": 4}).status == 143
    return folder


@pytest.mark.parametrize(
    ("env", "old", "new", "reason"),
    [
        ({"WIDTH": 4}, "", "", "was float32 [16, 8] and is now float32 [4, 8]"),
        ({"BATCH": 3}, "", "", "the batch size was 2 and is now 3"),
        ({"DATA_SEED": 1}, "", "", "is not what it was"),
        ({}, "AdamW", "SGD", "the script has no `optimizer` like the saved"),
        ({}, "for batch in loader", "for batch in iter(loader)", "the script takes a step before"),
        ({}, "    for batch", "    if step: continue\n    for batch", "the script goes past"),
        ({}, "for epoch", "[train(rows())]\nfor epoch", "the script takes a step before"),
        ({}, "for epoch", "sys.exit()\nfor epoch", "the script has ended without getting to"),
    ],
)
def test_a_script_that_does_not_fit_is_refused_and_loses_nothing(
    tmp_path, stopped, env, old, new, reason
):
    shutil.copytree(stopped, tmp_path, dirs_exist_ok=True)
    (tmp_path / "train.py").write_text((stopped / "train.py").read_text().replace(old, new))
    run = launch(tmp_path, ["python", "train.py"], RESUME, env=env)
    assert reason in run.said
    if "DATA_SEED" in env:  # which --resume accepts
        assert "may not be exact: the training data's content is not the same" in run.ok().said
        return
    assert run.status == 2
    assert "not resuming from the rescue checkpoint of step 4" in run.said
    assert not (tmp_path / "result.json").exists()
    assert left_in_epochs(tmp_path) == 4
    assert list(tmp_path.rglob("safelaunch_loop_0.zip"))


def left_in_epochs(folder):
    """Each step that has ended has a line there."""
    return len((folder / "epochs").read_text().splitlines())


def test_an_edited_script_goes_on_for_more_epochs_and_its_traceback_has_its_lines(
    tmp_path, stopped
):
    shutil.copytree(stopped, tmp_path, dirs_exist_ok=True)
    text = "# a new line\n" + (stopped / "train.py").read_text().replace(
        "        train(batch)\n", "        train(batch)\n        assert step < 20\n"
    )
    (tmp_path / "train.py").write_text(text)
    run = launch(tmp_path, ["python", "train.py"], RESUME, env={"EPOCHS": 4})
    assert "after step 4: may not be exact: the script has been edited" in run.said
    assert (run.status, steps_in(tmp_path)) == (1, span(1, 20))
    number = text.splitlines().index("        assert step < 20") + 1
    trace = f'Traceback (most recent call last):\n  File "{tmp_path}/train.py", line {number}, in'
    assert trace in run.stderr


def test_until_a_save_is_wanted_the_script_runs_as_python_compiled_it(tmp_path):
    check = """
for _ in range(5):
    train(rows())
    own = sys._getframe().f_code
    assert own.co_code == compile(open(__file__).read(), __file__, "exec").co_code
    assert sys.gettrace() is None
    assert type(iter(parts.loader())).__module__ == "torch.utils.data.dataloader"
"""
    launch(tmp_path, with_loop(tmp_path, check)).ok()
    assert not list(tmp_path.rglob("safelaunch_loop_*"))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[train(rows()) for _ in range(5)]\n", "it steps in no `for` or `while` statement"),
        (
            "def fit(_):\n    for _ in range(3):\n        train(rows())\nlist(map(fit, 'ab'))\n",
            "it is begun again by a library's code",
        ),
    ],
)
def test_a_loop_that_we_cannot_save_is_told_so_at_its_first_steps(tmp_path, text, reason):
    run = launch(tmp_path, with_loop(tmp_path, text)).ok()
    assert f"we cannot save this loop ahead of a stop: {reason}" in run.said


def test_a_model_that_the_script_deletes_between_two_trainings_is_freed(tmp_path):
    text = """
import gc, weakref
def main():
    first, accelerator = parts.Net(), parts.accelerator()
    first, own = accelerator.prepare(first, torch.optim.SGD(first.parameters(), lr=0.1))
    for _ in range(3):
        parts.loss_of(first, rows()).backward()
        own.step()
    reference = weakref.ref(first.layers[0].weight)
    del first, own, accelerator
    parts.log(gc.collect())
    gc.collect()
    assert reference() is None
    for _ in range(3):
        train(rows())
main()
"""
    launch(tmp_path, with_loop(tmp_path, text)).ok()


def test_sigterm_in_the_last_step_lets_the_script_finish(tmp_path):
    launch(tmp_path, with_loop(tmp_path, EPOCHS), env={"STOPS": 18}).ok()
    assert steps_in(tmp_path) == span(1, 18)
    assert (tmp_path / "result.json").exists()


def test_ranks_that_the_script_spawns(tmp_path):
    text = """
import os
def main(rank):
    parts.RANK, parts.RANKS = rank, 2
    torch.distributed.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=2)
    parts.seed()
    model = parts.ddp(parts.Net())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, batch in enumerate(parts.loader(3), 1):
        parts.begins(step)
        parts.loss_of(model, batch).backward()
        optimizer.step()
        parts.log(step)
    parts.finish(model)
if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""
    env = {"STORE": f"tcp://127.0.0.1:{harness.free_port()}"}
    check_is_exact(tmp_path, script(tmp_path, text), (4,), env=env)


def test_a_damaged_checkpoint_is_not_resumed(tmp_path, stopped):
    shutil.copytree(stopped, tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.rglob("safelaunch_loop_0.zip")
    path.write_bytes(path.read_bytes()[:1000])
    run = launch(tmp_path, ["python", "train.py"], RESUME)
    assert (run.status, steps_in(tmp_path)) == (2, span(1, 4)), run.said
    assert "the rescue checkpoint of step 4 is passed over" in run.said


def test_a_disk_that_is_too_full_for_the_save_leaves_the_job_to_its_signal(tmp_path, cgroups):
    typed = with_loop(
        tmp_path,
        "kept = torch.zeros(1)\n"
        + EPOCHS
        + "        kept = kept + torch.ones(1 << 20)\nprint(kept)\n",
    )
    made(tmp_path / "small")
    words = ["python", "-m", "safelaunch", *support.our_words(typed)]
    mount = "mount -t tmpfs -o size=3m tmpfs small && cd small"
    run = harness.run(in_private_mounts(mount, *words), tmp_path, env={"STOPS": 4})
    assert run.status == 143
    assert "going on without checkpoints of this loop: OSError: [Errno 28]" in run.said
    assert "saved step" not in run.said


def test_a_checkpoint_in_format_1_still_resumes(tmp_path):
    zipfile.ZipFile(Path(__file__).parents[2] / "fixtures/loop-format-1.zip").extractall(tmp_path)
    run = launch(tmp_path, ["python", "train.py"], NAME).ok()
    assert "training resumes after step 4: exact" in run.said
    assert run.stdout == harness.run(["python", "train.py"], tmp_path).ok().stdout
