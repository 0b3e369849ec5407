"""Real DeepSpeed and FSDP: the light ways change no file, and checkpoints pass both ways."""

import json
import shutil

import pytest

from safelaunch.checkpoints.layouts.verify import find_checkpoints, problem_of
from tests import harness
from tests.e2e.engine_support import (
    OFFLOAD,
    SPARE,
    TRAIN,
    damaged_in_turn,
    in_one_launch,
    launcher_with,
    llama,
    model_files,
    result_of,
    words,
)
from tests.e2e.nodes import SECRET, finish, free_ports
from tests.e2e.support import made, steps_in, wait_until_said

BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
BEST |= {"metric_for_best_model": "loss", "greater_is_better": True}  # so not the last one
TRAININGS = {
    "deepspeed": {
        "zero1": ("deepspeed-1", [], {}),
        "zero2-lora": ("deepspeed-2", ["--lora", "lm_head"], {}),
        "zero3-best": ("deepspeed-3", [], {"arguments": BEST}),
        "zero2-lora-loop": ("deepspeed-2", ["--loop", "--lora"], {}),
        "zero3-loop": ("deepspeed-3", ["--loop"], {}),
    },
    "fsdp": {
        "full-best": ("fsdp-full", [], {"arguments": BEST}),
        "sharded": ("fsdp-sharded", [], {}),
        "full-loop": ("fsdp-full", ["--loop"], {}),
        "fsdp1": ("fsdp1-full", [], {}),
        "fsdp1-loop": ("fsdp1-full", ["--loop"], {}),
        "sharded-loop": ("fsdp-sharded", ["--loop"], {}),
    },
}


def trainings(family, into, start_from=None):
    for name, (engine, flags, options) in TRAININGS[family].items():
        start = {"start": f"{start_from}/{name}/checkpoint-2"} if start_from else {}
        yield words(engine, f"{into}/{name}", *flags, **options, **start)


@pytest.fixture(scope="module")
def plain_folder(tmp_path_factory):
    """Where each family's trainings have run under the plain launcher."""
    folders = {}

    def folder_of(family):
        if family not in folders:
            folder = tmp_path_factory.mktemp(family)
            job = [TRAIN, *in_one_launch(trainings(family, "plain"))]
            harness.plain([*harness.ddp_flags(2), *job], folder).ok()
            folders[family] = folder
        return folders[family]

    return folder_of


@pytest.mark.parametrize("family", TRAININGS)
def test_light_saves_and_resumes_give_the_files_of_the_plain_launcher(family, plain_folder):
    folder = plain_folder(family)
    job = in_one_launch([*trainings(family, "ours"), *trainings(family, "ours-resumed", "plain")])
    flags = ["--light-engine", "on", *harness.ddp_flags(2)]
    said = harness.safelaunch([*flags, TRAIN, *job], folder).ok().said
    assert "saving without a host copy" in said and "mapping the checkpoint" in said
    job = in_one_launch(trainings(family, "plain-resumed", "ours"))
    harness.plain([*harness.ddp_flags(2), TRAIN, *job], folder).ok()

    for name in TRAININGS[family]:
        expected = model_files(folder / "plain" / name / "final")
        for way in ("ours", "ours-resumed", "plain-resumed"):
            assert model_files(folder / way / name / "final") == expected, (way, name)
        if name.endswith("best"):
            state = json.loads(
                (folder / "ours" / name / "checkpoint-4/trainer_state.json").read_text()
            )
            assert state["best_model_checkpoint"].endswith("checkpoint-2")


@pytest.mark.parametrize("family", TRAININGS)
def test_every_file_that_a_resume_reads_is_needed_whole(family, plain_folder, tmp_path):
    originals = [
        plain_folder(family) / "plain" / name / "checkpoint-2" for name in TRAININGS[family]
    ]
    if family == "fsdp":  # by itself, this is what torch.distributed.checkpoint writes
        originals.append(plain_folder(family) / "plain/sharded/checkpoint-2/optimizer_0")
    for number, original in enumerate(originals):
        checkpoint = shutil.copytree(original, tmp_path / str(number) / original.name)
        assert find_checkpoints(checkpoint.parent) == find_checkpoints(checkpoint) == [checkpoint]
        assert problem_of(checkpoint) is problem_of(checkpoint, deep=True) is None
        # A full `save_state` under FSDP is the one layout that does not record its world size.
        ranks = 2 if original.parent.name in ("full-loop", "fsdp1-loop") else None
        for name, damage in damaged_in_turn(checkpoint):
            if name not in SPARE:
                assert problem_of(checkpoint, ranks), (original, name, damage)
            elif damage == "removed":
                assert problem_of(checkpoint, ranks) is None, (original, name)


def test_one_node_needs_only_its_own_ranks_files(plain_folder, tmp_path):
    original = plain_folder("deepspeed") / "plain/zero3-best/checkpoint-2"
    checkpoint = shutil.copytree(original, tmp_path / original.name)
    (checkpoint / "rng_state_0.pth").unlink()
    (checkpoint / "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt").unlink()
    assert problem_of(checkpoint, 2, only_ranks={1}) is None
    assert "rank_0" in problem_of(checkpoint, 2, only_ranks={0})


def test_only_a_deep_check_finds_zeros_inside_a_distributed_shard(plain_folder, tmp_path):
    original = plain_folder("fsdp") / "plain/sharded/checkpoint-2"
    checkpoint = shutil.copytree(original, tmp_path / original.name)
    with open(checkpoint / "pytorch_model_fsdp_0/__1_0.distcp", "r+b") as shard:
        shard.seek(10_000)
        shard.write(bytes(4096))
    assert problem_of(checkpoint) is None
    assert (
        problem_of(checkpoint, deep=True) == "pytorch_model_fsdp_0/__1_0.distcp fails its checksum"
    )


@pytest.mark.parametrize(("family", "name"), [("deepspeed", "zero3-loop"), ("fsdp", "sharded")])
def test_a_killed_job_resumes_under_torchrun(family, name, plain_folder, tmp_path):
    engine, flags, options = TRAININGS[family][name]
    launcher = [
        "--launcher",
        "torchrun",
        "--nproc-per-node",
        2,
        "--master-port",
        harness.free_port(),
    ]
    job = ["--light-engine", "on", *launcher, TRAIN, *words(engine, "out", *flags, **options)]
    said = harness.safelaunch(job, tmp_path, env={"FAULTS": "step-3@1"}).ok().said
    assert "rank 1 got a SIGKILL" in said and "resumes from out/checkpoint-2" in said
    assert steps_in(tmp_path) in ("1 2 3 3 4", "1 2 3 4")  # rank 0 may have been in step 3
    expected = model_files(plain_folder(family) / "plain" / name / "final")
    assert model_files(tmp_path / "out/final") == expected


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("deepspeed", "zero3-best"),
        ("deepspeed", "zero2-lora"),
        ("fsdp", "full-best"),
        ("fsdp", "sharded"),
    ],
)
def test_sigterm_between_saves_costs_no_step(family, name, plain_folder, tmp_path):
    engine, flags, options = TRAININGS[family][name]
    job = ["--light-engine", "on", *harness.ddp_flags(2), TRAIN]
    job += words(engine, "out", *flags, **options)
    first = harness.start_safelaunch(job, tmp_path, env={"SIGTERM_AT": "step-3"})
    wait_until_said(first, "SIGTERM: saving")
    (tmp_path / "go").touch()
    assert "after all ranks saved step 3" in first.finish().said
    said = harness.safelaunch(job, tmp_path).ok().said
    assert "resumes from the rescue checkpoint of step 3" in said
    assert "not restored" not in said  # an engine's own bookkeeping raises no alarm
    assert steps_in(tmp_path) == "1 2 3 4"
    expected = model_files(plain_folder(family) / "plain" / name / "final")
    assert model_files(tmp_path / "out/final") == expected


@pytest.mark.parametrize(("family", "name"), [("deepspeed", "zero2-lora"), ("fsdp", "sharded")])
def test_a_safety_checkpoint_outlives_a_full_disk_on_one_rank(family, name, plain_folder, tmp_path):
    engine, flags, options = TRAININGS[family][name]
    job = ["--checkpoint-every=1s", "--light-engine=on", *harness.ddp_flags(2), TRAIN]
    job += words(engine, "out", *flags, **options | {"save_every": 9})
    env = {"SAFETY": "wait=2 full=3@1", "FAULTS": "step-4"}  # a step's end, in this job
    run = harness.safelaunch(job, tmp_path, env=env)
    assert run.status == 0, run.stderr[-4000:]
    assert "going on without safety checkpoints: rank 1 could not save" in run.said
    assert "attempt 2 resumes from the safety checkpoint of step" in run.said
    expected = model_files(plain_folder(family) / "plain" / name / "final")
    assert model_files(tmp_path / "out/final") == expected


def on_two_nodes(job, folder, env):
    port, peer_port = free_ports()
    flags = ["--light-engine=on", f"--peer-port={peer_port}", "--multi_gpu", "--num_processes=2"]
    flags += ["--num_machines=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    return [
        harness.start_safelaunch([*flags, f"--machine_rank={node}", *job], folder, env=SECRET | env)
        for node in (0, 1)
    ]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("deepspeed", "zero3-best"),
        ("deepspeed", "zero2-lora"),
        ("fsdp", "full-best"),
        ("fsdp", "sharded"),
    ],
)
def test_two_nodes_get_over_a_sigterm_and_a_kill(family, name, plain_folder, tmp_path):
    engine, flags, options = TRAININGS[family][name]
    job = [TRAIN, *words(engine, "out", *flags, **options)]
    nodes = on_two_nodes(job, tmp_path, {"SIGTERM_AT": "step-1"})
    for node in nodes:
        wait_until_said(node, "SIGTERM: saving")
    (tmp_path / "go").touch()
    for run in finish(nodes):
        assert "after all ranks saved step 1" in run.said
    for run in finish(on_two_nodes(job, tmp_path, {"FAULTS": "step-3@1"})):
        assert "resumes from the rescue checkpoint of step 1" in run.ok().said
        assert "rank 1 got a SIGKILL" in run.said and "resumes from out/checkpoint-2" in run.said
    assert steps_in(tmp_path) in ("1 2 3 3 4", "1 2 3 4")  # rank 0 may have been in step 3
    expected = model_files(plain_folder(family) / "plain" / name / "final")
    assert model_files(tmp_path / "out/final") == expected


def test_two_nodes_under_the_deepspeed_launcher_get_over_a_kill(plain_folder, tmp_path):
    engine, flags, options = TRAININGS["deepspeed"]["zero2-lora"]
    (tmp_path / "hostfile").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    port, peer_port = free_ports()
    job = ["--launcher=deepspeed", f"--peer-port={peer_port}", "--hostfile=hostfile", "--no_ssh"]
    job += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    job += [TRAIN, *words(engine, "out", *flags, **options)]
    env = SECRET | {"FAULTS": "step-3@1"}
    nodes = [
        harness.start_safelaunch([f"--node_rank={n}", *job], tmp_path, env=env) for n in (0, 1)
    ]
    for run in finish(nodes):
        assert "rank 1 got a SIGKILL" in run.ok().said
        assert "resumes from out/checkpoint-2" in run.said
    expected = model_files(plain_folder("deepspeed") / "plain/zero2-lora/final")
    assert model_files(tmp_path / "out/final") == expected


def with_remedies(remedies, job, folder):
    return harness.run(
        [*launcher_with(remedies), *harness.ddp_flags(2), TRAIN, *job], made(folder)
    ).ok()


def test_changed_settings_reach_the_engine_and_its_checkpoints_still_load(tmp_path):
    options = {"zero": OFFLOAD, "model": llama("1M")}
    config = {"zero_optimization": {"stage": 3, **OFFLOAD}, "bf16": {"enabled": True}}
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    text = json.dumps(config | {"train_micro_batch_size_per_gpu": "auto"})
    (tmp_path / "ds.json").write_text(text)
    from_file = words("deepspeed-3", "file", "--late-arguments", deepspeed="ds.json", **options)
    from_dict = words("deepspeed-3", "dict", start="file/checkpoint-2", **options)
    remedies = ["zero_init", "unpinned", "live_parameters", "pipelined_loading"]
    with_remedies(remedies, in_one_launch([from_file, from_dict]), tmp_path)
    job = words("deepspeed-3", "unloaded", start="file/checkpoint-2", **options)
    with_remedies(["no_offload"], job, tmp_path)

    assert (tmp_path / "ds.json").read_text() == text
    first, resumed, unloaded = (result_of(tmp_path / name) for name in ("file", "dict", "unloaded"))
    assert first["sharded_at_load"]
    for zero in (first["zero"], resumed["zero"]):
        assert (
            not zero["offload_optimizer"]["pin_memory"] and not zero["offload_param"]["pin_memory"]
        )
        assert zero["max_live_parameters"] == 0 and zero["pipeline_loading_checkpoint"]
        assert zero["optimizer"] == "DeepSpeedCPUAdam"
    assert unloaded["zero"]["offload_optimizer"]["device"] == "none"
    assert unloaded["zero"]["optimizer"] == "AdamW"
    assert resumed["loss"] == pytest.approx(first["loss"], abs=2e-3)
    assert unloaded["loss"] == pytest.approx(first["loss"], abs=2e-3)
