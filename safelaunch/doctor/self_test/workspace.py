"""The self-test's folders and processes, and their removal after any ending."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from safelaunch.doctor.self_test.policy import without_foreign_variables
from safelaunch.errors import SafelaunchError, UsageError
from safelaunch.protocol.debug import suppress
from safelaunch.wording import signal_name

OUTPUT_FILE = "output"
_MARK_VARIABLE = "SELF_TEST_FOLDER"
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "XDG_STATE_HOME", "HF_HOME", "CUDA_CACHE_PATH"),
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
)
_SETTINGS = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "true", "OMP_NUM_THREADS": "1"}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_MOST_TEMP_PATH_BYTES = 40  # sockets are made beneath it, and their paths must fit in 108

_POLL_S = 0.1
_LAUNCH_TIMEOUT_S = 900  # importing torch from a cold network file system takes minutes
_WAITS_AFTER_CTRL_C_S = (1, 60)  # the second kills the job, and safelaunch then clears up
_KILL_TIMEOUT_S = 30
_REMOVAL_TIMEOUT_S = 10


class StoppedError(SafelaunchError):
    def __init__(self, number: int) -> None:
        super().__init__(f"the self-test was stopped by {signal_name(number)}")
        self.exit_status = 128 + number


class Workspace:
    def __init__(
        self, folder: Path, temp: Path, environ: Mapping[str, str], signals: Sequence[int]
    ) -> None:
        """`signals` grows as we get them."""
        self.folder = folder
        self._signals = signals
        self.environ = without_foreign_variables(environ) | _SETTINGS
        self.environ |= {name: str(temp / name.lower()) for name in _CACHE_VARIABLES}
        self.environ |= {"TMPDIR": str(temp), _MARK_VARIABLE: str(folder)}
        # The launcher must be that of the Python whose versions we report.
        programs = os.path.dirname(sys.executable), environ.get("PATH", os.defpath)
        self.environ["PATH"] = os.pathsep.join(programs)
        if paths := environ.get("PYTHONPATH"):  # the jobs run in other folders
            absolute = map(os.path.abspath, paths.split(os.pathsep))
            self.environ["PYTHONPATH"] = os.pathsep.join(absolute)

    def run(
        self, argv: Sequence[str], folder: Path, watch: Callable[[int], None] = lambda _: None
    ) -> int | None:
        """The exit status, or None after a timeout. `watch` is called with the process's id."""
        deadline_s = time.monotonic() + _LAUNCH_TIMEOUT_S
        with open(folder / OUTPUT_FILE, "ab") as output:
            process = subprocess.Popen(
                argv,
                cwd=folder,
                env=self.environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            while not self._signals and process.poll() is None and time.monotonic() < deadline_s:
                watch(process.pid)
                time.sleep(_POLL_S)
            if self._signals:
                raise StoppedError(self._signals[0])
            return process.poll()
        finally:
            self._end(process)

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        for wait_s in _WAITS_AFTER_CTRL_C_S:
            if process.poll() is None:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGINT)
                    process.wait(wait_s)
        # Ranks have sessions of their own, and can outlive a plain launcher.
        deadline_s = time.monotonic() + _KILL_TIMEOUT_S
        while (left := self._processes()) and time.monotonic() < deadline_s:
            for each in left:
                with suppress(psutil.Error):
                    each.kill()
            time.sleep(_POLL_S)
        process.poll()

    def _processes(self) -> list[psutil.Process]:
        return [
            each
            for each in psutil.process_iter(["environ"])
            if (each.info["environ"] or {}).get(_MARK_VARIABLE) == str(self.folder)
        ]


def _remove(folder: Path) -> None:
    """NFS keeps a dead process's open files for a moment, under names that cannot be removed."""
    deadline_s = time.monotonic() + _REMOVAL_TIMEOUT_S
    shutil.rmtree(folder, ignore_errors=True)
    while folder.exists():
        if time.monotonic() > deadline_s:
            raise SafelaunchError(f"the self-test could not remove {folder}")
        time.sleep(_POLL_S)
        shutil.rmtree(folder, ignore_errors=True)


def _make_folder(stack: ExitStack, prefix: str, parent: str) -> Path:
    try:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError as error:
        raise UsageError(f"the self-test cannot write in {parent}: {error.strerror}") from error
    stack.callback(_remove, folder)
    return folder


@contextmanager
def open_workspace(environ: Mapping[str, str]) -> Iterator[Workspace]:
    """Checkpoints and journals go beneath the working directory, whose file system is on test.

    A signal is only noted, so that a second Ctrl-C cannot cut the removal short.
    """
    signals: list[int] = []
    with ExitStack() as stack:
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                before = signal.signal(number, lambda got, _: signals.append(got))
                stack.callback(signal.signal, number, before)
        temp_parent = tempfile.gettempdir()
        if len(os.fsencode(temp_parent)) > _MOST_TEMP_PATH_BYTES:
            temp_parent = "/tmp"
        temp = _make_folder(stack, "self-test-", temp_parent)
        folder = _make_folder(stack, "safelaunch-self-test-", os.getcwd())
        try:
            yield Workspace(folder, temp, environ, signals)
        except BrokenPipeError:
            raise
        except OSError as error:  # such as a full disk
            cause = ": ".join(str(each) for each in (error.filename, error.strerror) if each)
            raise SafelaunchError(f"the self-test cannot go on: {cause}") from error
