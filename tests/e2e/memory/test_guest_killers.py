"""A whole machine that runs out of RAM, which only a guest may do."""

import shutil

from tests import harness
from tests.rigs.guest import run_in_guest

SCRIPT = r"""
mount -o remount,ro /sys/fs/cgroup
cd "$(mktemp -d)"
echo 'own_remedies: [{name: frugal, env: {FRUGAL: 1}}]' > safelaunch.yaml
cat > hog.py <<'END'
import os, time
held = []
while not os.environ.get("FRUGAL"):
    held.append(b"x" * 2**21)
    time.sleep(0.01)
END
safelaunch --watchdog off --launcher none python hog.py kernel
echo "== status $?"
earlyoom -m 20,5 -r 0 --prefer '^python$' --avoid safelaunch & killer=$!
safelaunch --watchdog off --launcher none python hog.py earlyoom
echo "== status $?"
kill $killer
"""


def test_the_hosts_oom_killer_and_earlyoom_are_told_apart():
    harness.require(shutil.which("earlyoom"), "earlyoom")
    kernel, earlyoom, _ = (
        run_in_guest(["bash", "-c", SCRIPT], memory_mib=400).ok().output.split("== status 0")
    )
    assert "the kernel counted 1 OOM kill with the whole host out of RAM" in kernel
    assert "sending SIGTERM to process" in earlyoom
    assert "the signal probably came from earlyoom" in earlyoom
    for output in (kernel, earlyoom):
        assert "ran out of host RAM" in output
        assert "with your remedy frugal" in output
