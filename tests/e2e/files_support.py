"""Running the files_* jobs, and looking at the files that they leave."""

import hashlib
import signal

from tests import harness
from tests.e2e.support import DIRECT, made, wait_until_said

TRAINER = harness.JOBS / "files_trainer.py"
LOOP = harness.JOBS / "files_loop.py"


def launch(folder, job, flags=(), **env):
    return harness.safelaunch([*flags, *DIRECT, *job], made(folder), env=env)


def held_at(step, folder, args, **env):
    """Launches a job, which waits in this step until `hold-STEP` is removed."""
    (made(folder) / f"hold-{step}").touch()
    running = harness.start_safelaunch(args, folder, env=env)
    running.wait_for(folder / "held")
    return running


def stop_at(step, folder, job, flags=(), number=signal.SIGTERM, **env):
    """Launches a Trainer job, and signals safelaunch during this step."""
    running = held_at(step, folder, [*flags, *DIRECT, *job], **env)
    running.process.send_signal(number)
    wait_until_said(running, number.name)
    (folder / f"hold-{step}").unlink()
    stopped = running.finish()
    assert stopped.status == 128 + number, stopped.stderr[-4000:]
    (folder / "held").unlink()


def digests(folder):
    """Of each file's bytes, by its path inside the folder."""
    return {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file()
    }


def plant(folder, *names):
    """Makes files that are the user's, each large enough to pass for weights."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode().ljust(2 << 20, b"."))
    return {name: digest for name, digest in digests(folder).items() if name in names}


def lost(before, folder):
    """Those of the files that are no longer at their paths, with their bytes."""
    return sorted(name for name, _ in before.items() - digests(folder).items())


def lines_in(path):
    return path.read_text().splitlines()
