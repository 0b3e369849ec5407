"""Remedies, refusals, learning from measurements, and how a plan is shown."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from safelaunch.cli.plan import show_plan
from safelaunch.errors import RefusedError
from safelaunch.host.policy import Budget
from safelaunch.job.policy import Engine, Evaluation, Job, Loading, Lora, Model, Training
from safelaunch.plan.planner import Planner
from safelaunch.plan.policy.advice import space_warnings
from safelaunch.plan.policy.forecast import Measured
from safelaunch.plan.policy.plan import make_plan
from safelaunch.protocol import Proceed, Progress
from safelaunch.protocol.engines import WhichEngine
from safelaunch.protocol.facts import AboutToTrain, LatePlan
from safelaunch.protocol.process import RankInfo
from safelaunch.sizes import GIB, MIB, size_word

MODEL = Model(7 * 10**9, "a test", stored_dtype="bfloat16")
EIGHT_COPIES = Job(
    "train.py",
    local_ranks=8,
    model=MODEL,
    loading=Loading("float32", True),
    training=Training(lora=Lora()),
    devices_here=8,
)
OFFLOADED = Job(
    "train.py",
    model=MODEL,
    engine=Engine("deepspeed", "ds.json", 3, optimizer_offload="cpu", loads_sharded=True),
    training=Training(mixed_precision="bfloat16"),
    devices_here=1,
)
SMALL = Job("train.py", model=Model(1000, "a test"), training=Training(True, loader_workers=8))


def gib(size):
    return Budget(int(size * GIB), "a test's")


def planner(job, budget, said, force=False):
    return Planner(job, budget, [], share_weights="auto", force=force, say=said.append)


@pytest.mark.parametrize(
    ("budget_gib", "setting", "adjustments"),
    [
        (300, "auto", {}),
        (300, "on", {"share_weights": 1}),
        (64, "auto", {"share_weights": 1}),
        (128, "off", {"concurrent_loads": 4}),
        (64, "off", {"concurrent_loads": 2}),
    ],
)
def test_only_the_remedies_that_are_needed(budget_gib, setting, adjustments):
    plan = make_plan(EIGHT_COPIES, gib(budget_gib), share_weights=setting)
    assert (plan.adjustments, plan.refuses) == (adjustments, False)
    assert plan.adjusted.peak.likely <= plan.budget.bytes


def test_a_remedy_that_cannot_help_is_not_applied():
    job = replace(OFFLOADED, local_ranks=4, training=replace(OFFLOADED.training, loader_workers=2))
    assert make_plan(job, gib(100)).adjustments == {"unpinned": 1}
    assert make_plan(job, gib(100), disabled=["unpinned"]).adjustments == {}


def test_workers_are_cut_only_to_escape_certain_death():
    assert make_plan(SMALL, Budget(500 * MIB, "")).adjustments.get("loader_workers") is None
    assert make_plan(SMALL, Budget(120 * MIB, "")).adjustments["loader_workers"] == 4


def test_refusal_goes_by_the_low_bound():
    low = make_plan(OFFLOADED, gib(1)).adjusted.peak.low
    assert make_plan(OFFLOADED, Budget(int(low) - 1, "")).refuses
    just_enough = make_plan(OFFLOADED, Budget(int(low) + 1, ""))
    assert not just_enough.refuses and just_enough.adjusted.verdict(int(low) + 1) == "exceeds"


@pytest.mark.parametrize(
    "doubt",
    [
        {"model": None},
        {"in_doubt": True},
        {"readable": False},
        {"training": Training(may_freeze=True)},
    ],
)
def test_what_we_are_unsure_of_is_not_refused(doubt):
    assert not make_plan(replace(OFFLOADED, **doubt), gib(62)).refuses


def test_a_refusal_gives_figure_limit_cause_and_ways_out():
    request_gib = make_plan(OFFLOADED, gib(62)).request_bytes // GIB
    with pytest.raises(RefusedError) as refusal:
        planner(OFFLOADED, gib(62), []).check()
    assert str(refusal.value).splitlines() == [
        "not launching: this job needs at least 117 GiB of host RAM while training,"
        " and 62 GiB is available",
        "  the limit is a test's",
        "  52.2 GiB is offloaded optimizer state, for 7B parameters under ds.json",
        f"  any one of these fits: ask for {request_gib} GiB,"
        " use 3 nodes, offload to NVMe, offload nothing (if the GPUs have room), train with LoRA",
        "  --force launches anyway",
    ]


def test_force_turns_a_refusal_into_a_warning():
    said = []
    assert planner(OFFLOADED, gib(62), said, force=True).check() == {"unpinned": 1}
    assert said[0].startswith("this job may run out of host RAM while setting up")


def test_the_memory_to_ask_for_fits_with_a_resume():
    budget = gib(make_plan(OFFLOADED, gib(62)).request_bytes / GIB)
    resuming = replace(OFFLOADED, training=replace(OFFLOADED.training, resumes=True))
    assert make_plan(resuming, budget).adjusted.verdict(budget.bytes) == "fits"


def test_a_job_that_fits_but_could_not_resume_is_told_so():
    said = []
    planner(OFFLOADED, gib(135), said).check()
    assert len(said) == 1 and "resuming it may not" in said[0]


def test_the_launch_is_told_the_peaks_that_the_remedies_leave():
    assert planner(OFFLOADED, gib(200), []).spike is None
    tight = planner(OFFLOADED, gib(62), [])
    assert tight.spike.phase == "train"
    assert 117 * GIB < tight.estimated_bytes_by_phase["train"] < 125 * GIB


@pytest.mark.parametrize(
    ("engine", "training", "phase"),
    [
        (Engine("deepspeed", zero_stage=2), Training(lora=Lora(), uses_trainer=True), "save"),
        (Engine("deepspeed", zero_stage=3, loads_sharded=True), Training(resumes=True), "resume"),
        (Engine("fsdp", fsdp_version=2, gathers_on_save=True), Training(uses_trainer=True), "save"),
    ],
)
def test_a_spike_that_the_light_way_avoids_is_no_reason_to_refuse(engine, training, phase):
    job = replace(EIGHT_COPIES, engine=engine, training=training, loading=Loading("auto", True))
    plan = make_plan(job, gib(30))
    assert plan.as_launched.counted[phase].likely > 30 * GIB > plan.adjusted.counted[phase].likely
    assert "light_engine" in plan.adjustments and not plan.refuses
    assert (
        make_plan(job, gib(30), disabled=["light_engine"]).adjusted.verdict(30 * GIB) == "exceeds"
    )


def test_a_measured_peak_replaces_the_estimate():
    measured = [Measured(phase, 30 * GIB, False, {}) for phase in ("load", "train", "final")]
    plan = make_plan(OFFLOADED, gib(62), measured)
    assert plan.as_launched.peak.likely == 30 * GIB and not plan.refuses


def test_a_peak_cut_off_by_a_kill_is_a_lower_bound():
    estimated = make_plan(OFFLOADED, gib(200)).as_launched.counted["train"]

    def after_kill(size_gib):
        plan = make_plan(
            OFFLOADED,
            gib(200),
            [Measured("train", size_gib * GIB, True, {})],
            disabled=["unpinned"],
        )
        return plan.as_launched.counted["train"], plan.refuses

    assert after_kill(10) == (estimated, False)
    size, refuses = after_kill(201)
    assert size.likely > size.low == 201 * GIB and not refuses  # killed at this very limit
    assert after_kill(300)[1]


def test_a_measurement_without_a_remedy_does_not_condemn_the_job_with_it():
    plan = make_plan(EIGHT_COPIES, gib(64), [Measured("load", 220 * GIB, False, {})])
    assert (plan.adjustments, plan.refuses) == ({"share_weights": 1}, False)
    assert plan.adjusted.verdict(plan.budget.bytes) != "exceeds"


def test_what_saved_the_last_run_is_applied_from_the_start():
    fewer = {"prefetch": 1, "loader_workers": 2}
    measured = [
        Measured("train", 4 * GIB, True, {}),
        Measured("train", 4 * GIB, True, {"prefetch": 1}),
        Measured("train", 2 * GIB, False, fewer),
    ]
    plan = make_plan(SMALL, gib(4), measured)
    assert plan.as_launched.verdict(4 * GIB) == "exceeds"
    assert plan.adjustments["loader_workers"] == 2
    assert make_plan(SMALL, gib(16), measured).adjustments == {}


def test_a_resume_is_off_by_as_much_as_the_training_that_was_measured():
    estimated = make_plan(OFFLOADED, gib(1000)).as_launched.phases
    plan = make_plan(OFFLOADED, gib(1000), [Measured("train", 30 * GIB, False, {})])
    beyond_training = estimated["resume"].size.likely - estimated["train"].size.likely
    assert plan.as_launched.phases["resume"].size.likely == pytest.approx(
        30 * GIB + beyond_training
    )


def test_rows_that_were_shorter_than_we_guessed_do_not_shrink_a_resume():
    job = replace(EIGHT_COPIES, local_ranks=2, training=Training(True, lora=Lora()))
    resume = make_plan(job, gib(1000)).as_launched.phases["resume"].size
    measured = [Measured("train", int(resume.likely) + GIB, False, {})]
    assert make_plan(job, gib(1000), measured).as_launched.phases["resume"].size == resume


def test_a_guess_is_no_reason_for_a_remedy():
    job = replace(EIGHT_COPIES, local_ranks=2, training=Training(True, lora=Lora(), batch_size=64))
    plan = make_plan(job, gib(100))
    assert plan.as_launched.peak.likely > 100 * GIB
    assert (plan.adjustments, plan.verdict) == ({}, "unknown")


def test_gathered_logits_count_only_while_they_fit():
    evaluation = Evaluation(batch_size=8, rows=2000, length=512, gathers_logits=True)
    training = Training(lora=Lora(), evaluation=replace(evaluation, joins_on_host=False))
    job = replace(EIGHT_COPIES, local_ranks=2, loading=Loading("auto", True), training=training)
    row_bytes = 512 * 32_000 * 4

    def beyond_training(forecast):
        return forecast.counted["evaluate"].likely - forecast.counted["train"].likely

    roomy, short = make_plan(job, gib(400)), make_plan(job, gib(64))
    assert roomy.changes == [] and beyond_training(roomy.adjusted) == 2 * 2000 * row_bytes
    assert (short.as_launched.first_over(64 * GIB), short.verdict) == ("evaluate", "fits")
    assert beyond_training(short.adjusted) == 2 * 2 * 8 * row_bytes  # both ranks' batches, on both
    in_ram = [
        Measured(name, size * GIB, False, {}) for name, size in [("train", 5), ("evaluate", 250)]
    ]
    after_a_roomy_run = make_plan(job, gib(64), in_ram)
    assert after_a_roomy_run.verdict == "fits" and not after_a_roomy_run.refuses


def test_an_evaluation_batch_that_cannot_fit_is_named():
    evaluation = Evaluation(batch_size=64, length=2048)
    training = Training(True, lora=Lora(), sequence_length=8, evaluation=evaluation)
    said = []
    job = replace(EIGHT_COPIES, local_ranks=1, loading=Loading("auto", True), training=training)
    planner(job, gib(16), said).check()
    assert "while evaluating" in said[0] and "evaluate in batches of one row" in said[1]


def test_a_guess_at_the_length_of_the_rows_is_no_reason_to_warn():
    training = Training(True, lora=Lora(), sequence_length=4096)
    job = replace(EIGHT_COPIES, local_ranks=1, loading=Loading("auto", True), training=training)
    said = []
    guessing = planner(job, gib(16), said)
    guessing.check()
    assert said == [] and guessing.summary.endswith("(a guess)")
    cut_off = planner(replace(job, training=replace(training, rows_fall_short=True)), gib(16), said)
    assert cut_off.summary.endswith("and more the longer its rows are")
    planner(replace(job, training=replace(training, length_is_known=True)), gib(16), said).check()
    assert "may run out of host RAM while training" in said[0]


def test_a_guessed_engine_does_not_change_how_the_model_is_loaded():
    answers = []
    for is_guess in (True, False):
        job = replace(OFFLOADED, engine=replace(OFFLOADED.engine, is_guess=is_guess))
        planner(job, gib(400), []).handle(SimpleNamespace(answer=answers.append), WhichEngine())
    assert [isinstance(answer, Proceed) for answer in answers] == [True, False]


def test_too_little_shared_memory_or_disk():
    roomy = replace(EIGHT_COPIES, shm_free_bytes=GIB, disk_free_bytes=GIB)
    assert space_warnings(roomy) == []
    shm, disk = space_warnings(replace(roomy, shm_free_bytes=64 * MIB, disk_free_bytes=10 * MIB))
    assert shm.startswith("/dev/shm has 64 MiB free") and "has 10 MiB free" in disk


def test_a_late_plan_warns_once_and_answers_every_rank():
    said, answers = [], []
    late = planner(Job("train.py", devices_here=2), gib(62), said)
    assert late.check() == {} and late.summary == "its need is not yet known"
    zero = {"zero_optimization": {"stage": 2, "cpu_offload": True}}
    tensors = [["layers.0.w.weight", [10**4, 10**4], 70, 7 * 10**9]]
    facts = AboutToTrain("big", tensors, 7 * 10**9, {"deepspeed": zero, "dtype": "torch.bfloat16"})
    for number in range(2):
        rank = SimpleNamespace(info=RankInfo(number, number, 2, 2), answer=answers.append)
        assert late.handle(rank, facts) and not late.handle(rank, Progress("train"))
    assert answers == [LatePlan({"unpinned": 1})] * 2
    assert said[0].startswith("big has 7B parameters: it needs about")
    assert sum("may run out of host RAM" in line for line in said) == 1


def test_a_late_plan_cuts_workers_that_cannot_fit():
    answers = []
    late = planner(Job("train.py"), Budget(200 * MIB, ""), [])
    settings = {"dataloader_num_workers": 64, "use_cpu": True}
    facts = AboutToTrain("small", [["w", [4, 4], 1, 16]], 16, settings)
    late.handle(SimpleNamespace(info=None, answer=answers.append), facts)
    assert answers[0].adjustments["loader_workers"] == late.late_adjustments["loader_workers"] == 16


def test_json_has_the_promised_keys(capsys):
    assert show_plan(EIGHT_COPIES, gib(64), [], share_weights="auto", as_json=True) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["schema"], plan["budget"]) == (1, {"bytes": 64 * GIB, "source": "a test's"})
    assert plan["model"].items() >= {"parameters": 7 * 10**9, "source": "a test"}.items()
    assert (
        plan["job"].items() >= {"script": "train.py", "local_ranks": 8, "strategy": "ddp"}.items()
    )
    before, after = plan["as_launched"], plan["adjusted"]
    assert (before["verdict"], before["peak_phase"]) == ("exceeds", "load")
    assert after["low_bytes"] < after["peak_bytes"] < 64 * GIB
    assert plan["changes"] == ["sharing one copy of the weights between the ranks"]
    terms = before["phases"]["load"]["terms"]
    assert sum(term["peak_bytes"] for term in terms) == pytest.approx(before["peak_bytes"])


def test_the_table_shows_both_plans_and_what_to_ask_for(capsys):
    show_plan(EIGHT_COPIES, gib(64), [], share_weights="auto", as_json=False)
    text = capsys.readouterr().out
    over, within = (line for line in text.splitlines() if line.startswith("  load"))
    assert "█│█" in over and over.endswith("over") and "│█" not in within
    assert "209 GiB  float32 weights, a copy for each rank" in text
    assert f"--mem={size_word(make_plan(EIGHT_COPIES, gib(64)).request_bytes)} " in text


def test_plan_exits_78_only_for_a_refusal(capsys):
    assert show_plan(OFFLOADED, gib(62), [], share_weights="auto", as_json=False) == 78
    assert show_plan(Job("train.py"), gib(1), [], share_weights="auto", as_json=False) == 0
    assert "--params" in capsys.readouterr().out
