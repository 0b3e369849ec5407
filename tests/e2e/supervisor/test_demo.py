"""`make demo`, as a newcomer reads it."""

import re
import sys

from tests import harness


def test_the_demo_loses_no_step_where_a_plain_launcher_does(tmp_path):
    run = harness.run([sys.executable, harness.ROOT / "demo" / "story.py"], tmp_path)
    assert run.status == 0, (run.stdout + run.stderr)[-8000:]
    plain, ours, plain_loop, our_loop = map(int, re.findall(r"(\d+) steps? lost", run.stdout))
    assert (plain > 0, ours, plain_loop >= 27, our_loop) == (True, 0, True, 0), run.stdout
    assert "48 steps for a training of 48" in run.stdout
    assert "80 steps for a training of 80" in run.stdout
    assert run.stdout.count("bit for bit") == 2
    assert "host RAM was about to run out" in run.said
    assert "stopped by SIGTERM, after all ranks saved" in run.said
    assert not re.search("may not be exact|going on without", run.said), run.said
