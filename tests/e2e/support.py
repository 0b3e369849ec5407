"""Running the Trainer job in a folder, and reading what it did."""

import json
import sys

from tests import harness

# These also run with one rank, where accelerate's launcher would only add two seconds.
DIRECT = ["--launcher", "none", "python"]


def trainer_job(*shape, start=None, **arguments):
    words = [
        harness.JOBS / "trainer_job.py",
        harness.tiny_model(),
        "--arguments",
        json.dumps(arguments),
    ]
    return [*words, *(["--start", start] if start else []), "--shape", *shape]


def strain_job(**arguments):
    return [harness.JOBS / "strain_job.py", harness.tiny_model(), json.dumps(arguments)]


def demo_job():
    script = [harness.JOBS / "resizing_job.py", "--model_name_or_path", harness.tiny_model()]
    return [*harness.ddp_flags(2), *script, "--output_dir", "out"]


def endings_in(folder):
    return [each["cause"] for each in harness.journal_records(folder, "attempt_ended")]


def in_private_mounts(setup, *command):
    """`setup` is a shell command that mounts something."""
    unshare = ["unshare", "--mount", "--propagation", "private"]
    return [*unshare, "sh", "-c", f'{setup} && exec "$@"', "sh", *command]


def shell_loop(tries):
    """Runs the command that follows until it succeeds."""
    return ["sh", "-c", f'for _ in $(seq {tries}); do "$@" && exit; done; exit 1', "sh"]


def wait_until_said(job, text):
    harness.wait_until(lambda: text in job.stderr() or job.process.poll() is not None, text)
    assert text in job.stderr(), job.stderr()[-4000:]


def made(folder):
    folder.mkdir(exist_ok=True)
    return folder


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def steps_in(folder):
    return " ".join((folder / "steps").read_text().split())


def span(first, last, stage=""):
    return " ".join(f"{stage}{step}" for step in range(first, last + 1))


def undisturbed(folder, job, ranks=1, **options):
    """The result of the job without safelaunch."""
    if ranks > 1:
        harness.plain([*harness.ddp_flags(ranks), *job], made(folder), **options).ok()
    else:
        harness.run([options.get("python", sys.executable), *job], made(folder), **options).ok()
    return result_in(folder)


def with_faults(folder, job, faults, ranks=1, flags=(), env=None, **options):
    """Runs the job to its end under safelaunch, and checks that every SIGKILL did happen."""
    launcher = harness.ddp_flags(ranks) if ranks > 1 else DIRECT
    env = {"FAULTS": faults} | (env or {})
    run = harness.safelaunch([*flags, *launcher, *job], made(folder), env=env, **options).ok()
    assert {path.name for path in folder.glob("fired-*")} == {
        f"fired-{each}" for each in faults.split()
    }
    assert run.said.count("got a SIGKILL") == len(faults.split()), run.said
    return run


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_nlink) for path in files
    }
