"""A loop that saves by itself keeps its saves, and its own resume is the fallback."""

import os
import shutil

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from tests import harness
from tests.e2e.loops.support import check_is_exact, launch, left_in, script, stopped_at, undisturbed
from tests.e2e.support import DIRECT, span, steps_in

# It saves every three steps. WAY says how its own resume code gets back into the epoch.
OWN = """
import argparse, os
parser = argparse.ArgumentParser()
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()
parts.seed()
accelerator = parts.accelerator(project_dir="out", log_with=os.environ.get("TRACKER"))
accelerator.init_trackers("run")
model = parts.Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
loader = accelerator.prepare(parts.loader())
parts.log(f"{args.resume_from_checkpoint} {os.environ.get('SAFELAUNCH_CHECKPOINT')}", "handed")
step, way = 0, os.environ.get("WAY", "replays")
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
    step = int(args.resume_from_checkpoint.rpartition("_")[2])
first_epoch, skipped = divmod(step, 6)
for epoch in range(first_epoch, parts.EPOCHS):
    batches = loader
    if way == "skips" and skipped and epoch == first_epoch:
        batches = accelerator.skip_first_batches(loader, skipped)
    for index, batch in enumerate(batches):
        if way == "continues" and epoch == first_epoch and index < skipped:
            continue
        place = index + skipped if way == "skips" and epoch == first_epoch else index
        parts.begins(step := step + 1)
        loss = parts.loss_of(model, batch) * (1 + place)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss.item()}, step=step)
        if step % 3 == 0:
            accelerator.save_state(f"out/step_{step}")
    parts.log(f"{epoch} {step}")
accelerator.end_training()
parts.finish(model)
"""


@pytest.mark.parametrize("way", ["replays", "skips", "continues"])
def test_nothing_is_skipped_twice_after_its_own_resume_code(tmp_path, way):
    check_is_exact(tmp_path, script(tmp_path, OWN), (4, 9), env={"WAY": way})
    ours = tmp_path / "ours"
    handed = [os.path.realpath(ours / f"out/step_{step}") for step in (3, 9)]
    assert (ours / "handed").read_text().splitlines() == [
        "None None",
        *(f"{x} {x}" for x in handed),
    ]
    assert len(list(ours.glob("out/step_*"))) == 6


def test_its_own_save_is_used_once_it_is_newer_and_ours_goes_on_from_such_a_resume(tmp_path):
    typed, env = script(tmp_path, OWN), {"WAY": "skips", "KILLS": 11}
    stopped, last = stopped_at(tmp_path / "ours", typed, (4, 11), env)
    assert "training resumes from out/step_9: may not be exact" in stopped.said
    assert "training resumes after step 11: exact" in last.said
    assert steps_in(tmp_path / "ours") == f"{span(1, 10)} {span(10, 18)}"
    stopped_at(tmp_path / "once", typed, (4,), env)
    assert left_in(tmp_path / "ours") == left_in(tmp_path / "once")


def test_it_falls_back_on_its_own_save_if_it_does_not_get_to_ours(tmp_path):
    typed = script(tmp_path, OWN)
    assert launch(tmp_path, typed, env={"STOPS": 4}).status == 143
    script(tmp_path, OWN.replace("enumerate(batches)", "enumerate(iter(batches))"))
    run = launch(tmp_path, typed, ["--resume"]).ok()
    assert "cannot resume from the rescue checkpoint of step 4: the script takes a step" in run.said
    assert "training resumes from out/step_3" in run.said


UNSEEN = """
import os
parts.seed()
model = parts.Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
done = 0
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
for step in range(done + 1, 13):
    parts.begins(step)
    parts.loss_of(model, [torch.randn(2, 8)] * 2).backward()
    optimizer.step()
    if step % 3 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, "last.pt")
"""


def test_a_newer_checkpoint_that_it_finds_by_itself_is_not_trained_over(tmp_path):
    (first,) = stopped_at(tmp_path, script(tmp_path, UNSEEN), (4,), {"KILLS": 10})
    assert "training resumes after step 4: exact" in first.said
    assert "has loaded last.pt, which is newer than the rescue checkpoint of step 4" in first.said
    assert steps_in(tmp_path) == span(1, 12)


def test_a_tracker_shows_no_step_twice(tmp_path):
    typed, env = script(tmp_path, OWN), {"WAY": "skips", "TRACKER": "tensorboard", "KILLS": 12}
    stopped_at(tmp_path, typed, (4,), env)
    assert steps_in(tmp_path) == f"{span(1, 11)} {span(10, 18)}"
    (folder,) = {path.parent for path in tmp_path.rglob("events.out.*")}
    events = (x for path in sorted(folder.iterdir()) for x in EventFileLoader(str(path)).Load())
    assert sorted(each.step for each in events if each.summary.value) == list(range(1, 19))


def test_with_the_setting_off_it_is_stopped_at_its_own_save(tmp_path):
    typed = script(tmp_path, OWN.replace("parts.begins(step := step + 1)", STOPS_BY_ITSELF))
    run = launch(tmp_path, typed, ["--save-loops=off"])
    assert run.status == 143
    assert "saving and stopping at the script's next save" in run.said
    assert not list(tmp_path.rglob("safelaunch_loop_*"))


def test_with_the_setting_off_no_safety_checkpoint_is_promised(tmp_path):
    step = "import torch; torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()"
    said = harness.safelaunch(["--save-loops=off", *DIRECT, "-c", step], tmp_path).ok().said
    assert "safelaunch: after a sudden kill, a retry could not resume this training" in said


STOPS_BY_ITSELF = """step += 1
        link = sys.modules["safelaunch.agent.link"].link
        if step == 4:
            parts.wait_until(lambda: link.slot.defers_signals)
            os.kill(os.getpid(), 15)
            parts.wait_until(lambda: "next save" in open("/proc/self/fd/2").read())"""


def test_deleting_the_output_folder_starts_anew(tmp_path):
    typed = script(tmp_path, OWN)
    expected = undisturbed(tmp_path / "reference", typed)
    assert launch(tmp_path, typed, env={"STOPS": 4}).status == 143
    shutil.rmtree(tmp_path / "out")
    launch(tmp_path, typed).ok()
    assert steps_in(tmp_path) == f"{span(1, 4)} {span(1, 18)}"
    assert left_in(tmp_path)["result.json"] == expected["result.json"]
