"""One case of one job: launching it, disturbing it, and noting what is seen."""

import json
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import psutil

from safelaunch.doctor.self_test import policy
from safelaunch.doctor.self_test.policy import Case, Job, Leak, Seen
from safelaunch.doctor.self_test.setup import SCRIPTS
from safelaunch.doctor.self_test.workspace import OUTPUT_FILE, Workspace
from safelaunch.host.files import read_text
from safelaunch.host.processes import footprint_of
from safelaunch.journal.file import JOURNAL_NAME, read_records
from safelaunch.journal.policy.records import AttemptEnded, Record, Saved
from safelaunch.journal.runs import run_folders
from safelaunch.protocol.debug import suppress
from safelaunch.settings import Settings
from safelaunch.sizes import size_word

_CONFIG_FILE = "accelerate.json"  # in place of the user's default, which may name other machines
_LAST_LINES = 25
# Swap would absorb the leak. One retry is all that a case needs, and a second shows a repeat.
_FLAGS = ("--swap=off", "--retries=2", "--memory-wait=0", "--requeue=off")


def _accelerate_config(ranks: int) -> dict[str, object]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        free_port = listener.getsockname()[1]
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU",
        "num_processes": ranks,
        "main_process_port": free_port,
        "mixed_precision": "no",
        "use_cpu": False,
    }


class Trial:
    def __init__(self, workspace: Workspace, job: Job, case: Case, ranks: int) -> None:
        self._workspace, self._job, self._case, self._ranks = workspace, job, case, ranks
        self._folder = Path(tempfile.mkdtemp(prefix=f"{job.name}-", dir=workspace.folder))
        self._was_signalled = False
        self._peak_bytes = 0
        # A copy is a script like the user's, where ours would count as an installed library.
        shutil.copyfile(SCRIPTS / f"{job.name}.py", self._folder / "train.py")
        if ranks > 1:
            (self._folder / _CONFIG_FILE).write_text(json.dumps(_accelerate_config(ranks)))

    def plain(self) -> Seen:
        launcher = ["accelerate", "launch"] if self._ranks > 1 else []
        return self._seen([self._launch(launcher)])

    def supervised(self, leak: Leak | None = None) -> Seen:
        launcher = [sys.executable, "-m", "safelaunch", *_FLAGS]
        if self._ranks == 1:
            launcher.append("--launcher=none")
        if self._case is Case.KILL and not self._job.saves_by_itself:
            launcher.append("--checkpoint-every=1s")
        if leak:
            launcher.append(f"--memory-limit={size_word(leak.limit_bytes)}")
        statuses = [self._launch(launcher, leak.bytes_per_step if leak else 0)]
        if self._case is Case.SIGTERM and self._was_signalled and statuses[0]:
            statuses.append(self._launch(launcher))
        return self._seen(statuses)

    def _launch(self, launcher: Sequence[str], leak_bytes_per_step: int = 0) -> int | None:
        # For one rank, accelerate's launcher would only add its imports to each attempt.
        before_script = ["--config_file", _CONFIG_FILE] if self._ranks > 1 else [sys.executable]
        argv = [*launcher, *before_script, "train.py", self._case.value, str(leak_bytes_per_step)]
        return self._workspace.run(argv, self._folder, self._watch)

    def _watch(self, launcher_pid: int) -> None:
        if self._was_signalled or not (steps := self._steps()):
            return
        rank_pid, step = steps[-1]
        with suppress(psutil.Error):
            launcher = psutil.Process(launcher_pid)
            job = {each.pid: each for each in launcher.children(recursive=True)}
            # With no cgroup, the supervisor measures a job that is far from its limit only seldom.
            used_bytes = sum(footprint_of(pid).anonymous_bytes for pid in job)
            self._peak_bytes = max(self._peak_bytes, used_bytes)
            saves = [x.step for x in self._records() if isinstance(x, Saved) and x.is_usable]
            if rank_pid in job and policy.is_time_to_signal(self._case, step, saves):
                if self._case is Case.KILL:
                    job[rank_pid].send_signal(signal.SIGKILL)
                else:
                    launcher.send_signal(signal.SIGTERM)
                self._was_signalled = True

    def _steps(self) -> list[tuple[int, int]]:
        text = read_text(self._folder / policy.STEPS_FILE.format(rank=self._ranks - 1))
        whole_lines = text.split("\n")[:-1]
        return [(int(pid), int(step)) for pid, step in map(str.split, whole_lines)]

    def _records(self) -> list[Record]:
        folders = run_folders(self._folder / Settings.state_dir)
        return [record for each in folders for record in read_records(each / JOURNAL_NAME)]

    def _output(self) -> tuple[str, ...]:
        """All of safelaunch's lines, and the last of the job's."""
        text = read_text(self._folder / OUTPUT_FILE).replace(f"{self._folder}/", "")
        lines = list(filter(str.strip, text.splitlines()))
        earlier = [line for line in lines[:-_LAST_LINES] if line.startswith("safelaunch:")]
        return (*earlier, *lines[-_LAST_LINES:])

    def _seen(self, statuses: Sequence[int | None]) -> Seen:
        endings = [each for each in self._records() if isinstance(each, AttemptEnded)]
        peaks_bytes = [x for each in endings for x in each.peak_bytes_by_phase.values()]
        processes = groupby(self._steps(), key=lambda each: each[0])
        weight_files = (policy.WEIGHTS_FILE.format(rank=rank) for rank in range(self._ranks))
        seen = Seen(
            statuses=tuple(statuses),
            causes=tuple(each.cause for each in endings),
            steps_by_process=tuple(tuple(step for _, step in steps) for _, steps in processes),
            weights=tuple(read_text(self._folder / name) for name in weight_files),
            was_signalled=self._was_signalled,
            peak_bytes=max([self._peak_bytes, *peaks_bytes]),
            output=self._output(),
        )
        shutil.rmtree(self._folder, ignore_errors=True)
        return seen
