"""Running the hand-written loops of tests/jobs/loops, and comparing what they leave."""

from tests import harness
from tests.e2e.support import made

LOOPS = harness.JOBS / "loops"
# With torchrun, as plain DDP scripts are. The others go through accelerate's launcher.
PLAIN_TORCH = {"compiled", "epoch_function", "folds", "imported", "no_loader", "two_models"}


def command(shape, ranks=2, *words):
    """As typed without safelaunch. `shape` may be a path."""
    script = LOOPS / f"{shape}.py" if isinstance(shape, str) else shape
    if ranks == 1 or shape == "lightning_fit":  # Lightning starts its own ranks
        return ["python", script, *words]
    if shape in PLAIN_TORCH:
        return ["torchrun", "--nproc-per-node", ranks, "--master-port", harness.free_port(), script]
    return ["accelerate", "launch", *harness.ddp_flags(ranks), script, *words]


def our_words(typed):
    if typed[0] == "accelerate":
        return typed[2:]
    return ["--launcher", *["none"] * (typed[0] == "python"), *typed]


def left_in(folder):
    """The final weights, the epochs' log, and each step that was begun."""
    return {name: (folder / name).read_text() for name in ("result.json", "epochs", "steps")}


def undisturbed(folder, typed, **options):
    harness.run(typed, made(folder), **options).ok()
    return left_in(folder)


def launch(folder, typed, flags=(), **options):
    return harness.safelaunch([*flags, *our_words(typed)], made(folder), **options)


def stopped_at(folder, typed, steps, env=None, **options):
    """Launches it again after each SIGTERM. Returns the launches that resumed."""
    options["env"] = (env or {}) | {"STOPS": " ".join(map(str, steps))}
    runs = []
    for step in steps:
        runs.append(run := launch(folder, typed, **options))
        assert run.status == 143, run.stderr[-4000:]
        assert f"stopped by SIGTERM, after all ranks saved step {step}" in run.said
    return [*runs[1:], launch(folder, typed, **options).ok()]


def check_is_exact(tmp_path, typed, steps=(4, 12), **options):
    """In epochs of six steps, that is in mid-epoch and at an epoch's last step."""
    expected = undisturbed(tmp_path / "reference", typed, **options)
    runs = stopped_at(tmp_path / "ours", typed, steps, **options)
    assert left_in(tmp_path / "ours") == expected
    for step, run in zip(steps, runs, strict=True):
        assert f"resumes after step {step}: exact" in run.said
        assert "may not be exact" not in run.said
    assert not list((tmp_path / "ours").rglob("safelaunch_loop_*"))
    return runs


def script(folder, text):
    """Of one rank, with `parts` to hand."""
    path = folder / "train.py"
    path.write_text(f"import sys; sys.path.append({str(LOOPS)!r}); import parts, torch\n{text}")
    return ["python", path]
