import re
import sys

import pytest

from tests import harness


def test_a_quick_share_of_the_seeded_cases():
    run = harness.run([sys.executable, "-m", "tests.nothing_is_lost", "150"], harness.ROOT)
    assert run.status == 0, (run.stdout + run.stderr)[-8000:]
    assert int(re.search(r"150 cases, (\d+) restarts, 0 failed", run.stdout)[1]) > 100


@pytest.mark.parametrize(
    "seed", [613, 988], ids=["an-untouched-file-in-a-copy", "new-samples-in-an-old-folder"]
)
def test_rare_cases(seed):
    run = harness.run([sys.executable, "-m", "tests.nothing_is_lost", "1", str(seed)], harness.ROOT)
    assert run.status == 0, (run.stdout + run.stderr)[-8000:]
