"""Looking at a silent rank must not harm it, and must tell work from a hang."""

import sys

import pytest

from tests import harness
from tests.e2e.support import endings_in

IN_TRAINING = """
import ctypes, os, pathlib, signal, threading
from safelaunch.agent.link import link
from safelaunch.protocol import RUNTIME_DIR_VARIABLE, Phase
from safelaunch.protocol.emergency import stack_file_name

link.enter(Phase.TRAIN, 1)
"""

# A signal that lands in the middle of a call crashes faulthandler only now and then, so this rank
# holds all signals back, and says which came. Its stack is the same in every sample.
COMPUTES_ON_ONE_LINE = """
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
stack = pathlib.Path(os.environ[RUNTIME_DIR_VARIABLE], stack_file_name(os.getpid()))
answered_ns = set()
while len(answered_ns) < 8 and not signal.sigpending():  # more samples than one look takes
    for number in range(2_000_000): number += 1
    if "rank.py" in stack.read_text():
        answered_ns.add(stack.stat().st_mtime_ns)
print(sorted(signal.sigpending()))
"""

# Its threads make each answer long, and writing those must not pass for work.
SPINS_IN_C = """
for _ in range(60):
    threading.Thread(target=threading.Event().wait, daemon=True).start()

def never_returns(libc, lock):
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    libc.pthread_spin_lock(lock)

never_returns(ctypes.{library}(None), ctypes.create_string_buffer(8))
"""


def run_rank(script, folder):
    (folder / "rank.py").write_text(IN_TRAINING + script)
    flags = ["--stall-timeout=1", "--retries=0", "--grace-period=0", "--launcher=none"]
    return harness.safelaunch([*flags, "env", "LOCAL_RANK=0", sys.executable, "rank.py"], folder)


def test_a_rank_that_is_running_python_is_no_hang_and_gets_no_signal(tmp_path):
    assert run_rank(COMPUTES_ON_ONE_LINE, tmp_path).ok().stdout == "[]\n"
    assert endings_in(tmp_path) == ["success"]


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["without-the-gil", "with-the-gil"])
def test_a_rank_that_spins_as_if_for_its_gpu_is_a_hang_and_shows_where(library, tmp_path):
    run = run_rank(SPINS_IN_C.format(library=library), tmp_path)
    assert endings_in(tmp_path) == ["stalled"]
    assert "in never_returns" in run.said
