"""The commands of docs/tutorial.md, as they are written."""

import json
import re

from tests.harness import ROOT, Running, run, wait_until

BLOCKS = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text())
RUN_ID = r"[0-9a-f]{12}-\d+"


def beginnings(text):
    """Of each line, the words before its first figure, host or path. The rest varies."""
    lines = (re.split(r"\d| on |, in ", re.sub(RUN_ID, "ID", line))[0] for line in text.split("\n"))
    return {" ".join(line.split()) for line in lines}


def test_the_tutorial(tmp_path):
    commands = iter(text for language, text in BLOCKS if language == "sh")
    outputs = iter(text for language, text in BLOCKS if not language)
    offline = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}

    def start(expected):
        command = next(commands)
        assert expected in command
        return Running(["bash", "-ec", command], tmp_path, env=offline)

    def enter(expected):
        return start(expected).finish().ok()

    def wait_for_line(pattern):
        def find():
            assert job.process.poll() is None, job.stderr()[-6000:]
            return re.search(pattern, job.stderr())

        return wait_until(find, pattern)

    def status():
        [entry] = json.loads(run(["safelaunch", "status", "--json"], tmp_path).ok().stdout)["runs"]
        return entry

    enter("cat > train.py")
    job = start("safelaunch --multi_gpu")
    assert "of host RAM to use; the limit is" in next(outputs)
    wait_for_line(r"(?s)of host RAM to use; the limit is.* 2/600")

    seen, shown = enter("safelaunch status").stdout, next(outputs)
    assert re.match(rf"run {RUN_ID} is running", seen)
    labels = [re.findall(r"(?m)^  (.+?)  ", text) for text in (seen, shown)]
    assert labels[0] == labels[1]

    seen = enter("safelaunch save").stdout
    assert beginnings(next(outputs)) <= beginnings(seen)
    saved_step = int(re.search(r"saved step (\d+)", seen)[1])
    wait_for_line(rf" {saved_step + 2}/600")

    enter("kill -9")
    resumed_step = int(wait_for_line(r"training resumes after step (\d+).*: exact")[1])
    assert resumed_step >= saved_step
    wait_for_line(rf"(?s)training resumes.* {resumed_step + 3}/600")

    seen, after_the_kill = enter("safelaunch stop").stdout, next(outputs)
    assert beginnings(next(outputs)) <= beginnings(seen)
    stopped = job.finish()
    assert stopped.status == 75, stopped.said
    assert "rank 1 got a SIGKILL while training" in after_the_kill
    assert "rank 1 got a SIGKILL" in stopped.said
    step = status()["checkpoint_step"]
    assert f"after all ranks saved step {step}\n" in stopped.said

    seen = enter("safelaunch checkpoints").stdout
    for text, last_step in ((seen, step), (next(outputs), r"\d+")):
        assert re.search(rf"(?m)^out/.*checkpoint-{last_step} +good", text)

    said = enter("safelaunch --multi_gpu").said
    assert beginnings(next(outputs).strip()) <= beginnings(said)
    assert re.search(rf"training resumes after step {step}\b.*: exact", said)
    assert (status()["state"], status()["step"]) == ("finished", 600)

    seen = enter("safelaunch report").stdout
    for text in (seen, next(outputs)):
        assert text.startswith("train.py finished in attempt 3")
        causes = [re.split("  +", row)[3] for row in re.findall(r"(?m)^\d .*", text)]
        assert causes == ["killed", "safelaunch stop", "finished"]

    assert enter("safelaunch clean").stdout == next(outputs)
    assert (tmp_path / "out/model.safetensors").exists()
    assert [*commands, *outputs] == []
