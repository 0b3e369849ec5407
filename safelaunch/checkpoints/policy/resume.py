"""Whether a job is still the recorded one, whether it can be resumed, and how exactly."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from safelaunch.job.policy import ScriptHints
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import changed_variables
from safelaunch.journal.policy.records import LOOP_CALL, CallBegan, Launched, Saved
from safelaunch.protocol.training import DataCheck, StateRestored, StepsRedone, Trait, digest
from safelaunch.remedies.loaders import LOADER_PERSISTENCE, LOADER_WORKERS
from safelaunch.remedies.row import Adjustments

_REASONS = {
    Trait.OWN_RESUME_CODE: "the script's own resume code decides the data order and random draws",
    Trait.UNSEEN_SAVE: "we did not see the save, and judged it by its files",
    Trait.SOME_RANKS_SAVED: "only some ranks called save_state: the others' random state is lost",
    Trait.NO_CENSUS: "the checkpoint has no record of the script's own state",
    Trait.NO_POSITION: "the data may not go on from where it was",
    Trait.STREAMING: "streaming data may come in another order",
    Trait.PERSISTENT_WORKERS: "persistent loader workers draw other random numbers after a restart",
    Trait.UNORDERED_LOADER: "dataloader_in_order is off, so batches come in no fixed order",
    Trait.NO_DATA_SKIP: "ignore_data_skip starts the epoch's data again",
    Trait.SPANS_EPOCHS: "this transformers miscounts epochs that end inside an accumulation",
    Trait.MID_GENERATION: "it was saved inside a generation batch, which is generated anew",
    Trait.SYNCED_REFERENCE: "sync_ref_model changes the reference model, which no checkpoint holds",
    Trait.OWN_GENERATOR: "the collator or data set has a random generator that no checkpoint holds",
    Trait.NO_EPOCH_END_REPLAY: "we cannot have this Trainer run the epoch's pending evaluation",
    Trait.MID_STEP: "it was saved in the middle of a step",
    Trait.PAUSED: "a callback had stopped the training there, which we take for a pause",
    Trait.OWN_SAMPLER: "a sampler that we do not know may give the data another order",
    Trait.MODEL_CHANGED: "the script had frozen or unfrozen weights, and must do so again",
    Trait.CALLBACK_STATE: "a callback keeps state that no checkpoint holds",
    Trait.CPU_ADAM: "DeepSpeed's offloaded optimizer resumes with a small drift",
    Trait.FSDP1: "FSDP1's resume has not been shown to be exact",
}
_REASONS_BY_REMEDY = {
    LOADER_PERSISTENCE: "loader workers that start anew for each epoch draw other random numbers",
    "stream_workers": "fewer workers read an iterable data set in another order",
    "data_processes": "fewer processes may have grouped and packed the data differently",
    "micro_batch": "a smaller micro-batch changes rounding and random draws",
}
# These still matter when no step is left to take.
_AFTER_THE_LAST_STEP = (
    Trait.NO_CENSUS,
    Trait.CALLBACK_STATE,
    Trait.OWN_RESUME_CODE,
    Trait.UNSEEN_SAVE,
)
# What a rank no longer lacks once it has put back its state, and its place in the data.
_MENDED_BY_CENSUS = {Trait.MID_GENERATION, Trait.SYNCED_REFERENCE}
_MENDED_BY_POSITION = {Trait.STREAMING, Trait.OWN_GENERATOR, Trait.MID_EPOCH}


class Comparison(Struct, frozen=True):
    differences: list[str]
    is_asked_for: bool  # with --resume, or by a remedy of the user's
    is_news: bool  # to the journal


def differences(recorded: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A fact that only one side has is no difference: a library adds some, a probe may fail."""
    return [
        f"{name} is not the same"
        if "#" in (value[:1], now[name][:1])
        else f"{name} was {value} and is now {now[name]}"
        for name, value in recorded.items()
        if now.get(name, value) not in (value, digest(value))  # a journal may hold it in the clear
    ]


def launch_at(history: History, time_s: float) -> Launched:
    launches = history.launches
    return next((each for each in reversed(launches) if each.time_s <= time_s), launches[-1])


def variables_changed_since(history: History, hints: ScriptHints, time_s: float) -> list[str]:
    """Of those that the script names."""
    before, now = launch_at(history, time_s).variables, history.launches[-1].variables
    return sorted(changed_variables(before, now) & hints.variables)


def _edited_configs(history: History, hints: ScriptHints, save: Saved) -> list[str]:
    launch = launch_at(history, save.time_s)
    if not launch.run_folder:  # it recorded one digest of them all
        is_edited = launch.config_digest.partition("-")[0] != hints.config_digest.partition("-")[0]
        return [" or ".join(history.begun[-1].config_files) or "a config file"] * is_edited
    earlier = [each for each in history.begun if each.time_s <= save.time_s] or history.begun[:1]
    before, now = earlier[-1].config_files, history.begun[-1].config_files
    return [name for name in now if before.get(name, now[name]) != now[name]]


def edits_since(history: History, hints: ScriptHints, save: Saved) -> list[str]:
    """Changes since the save whose effect on the training we cannot see."""
    is_edited = launch_at(history, save.time_s).script_digest != hints.digest
    changed = variables_changed_since(history, hints, save.time_s)
    edited = ["the script"] * is_edited + _edited_configs(history, hints, save)
    return [f"{each} has been edited" for each in edited] + [f"${x} has changed" for x in changed]


def compare_with_record(
    history: History, hints: ScriptHints, now: CallBegan, resume: bool, data_check: str
) -> Comparison:
    recorded = history.calls.get(now.call, {}).get(now.rank)
    if recorded is None:
        return Comparison([], is_asked_for=False, is_news=True)
    found = differences(recorded.description, now.description)
    if data_check == DataCheck.CHANGED:
        found.append("the training data's content is not the same")
    if recorded.time_s >= history.launches[-1].time_s:
        is_news = (recorded.description, recorded.traits) != (now.description, now.traits)
        return Comparison(found, recorded.time_s < history.own_remedy_s, is_news)
    if recorded.output_folder != now.output_folder:
        # A new folder alone may be a timestamp. With a new variable, it is another experiment.
        changed = variables_changed_since(history, hints, recorded.time_s)
        found += [f"${name} has changed, and so has the output folder" for name in changed]
    return Comparison(found, is_asked_for=resume, is_news=True)


def why_draws_differ(traits: Collection[str], adjustments: Adjustments) -> list[str]:
    """Why the batches and random draws are not those of an undisturbed run."""
    return _why_data_draws_differ(traits, adjustments) + [
        reason for name, reason in _REASONS_BY_REMEDY.items() if name in adjustments
    ]


def _why_data_draws_differ(traits: Collection[str], adjustments: Adjustments) -> list[str]:
    if Trait.RANDOM_DATA in traits:
        subject = "a random collator or data set draws other numbers"
    elif Trait.UNPROBED_DATA in traits:
        subject = "we did not see the data fetched, and if it is random it draws other numbers"
    else:
        return []
    if LOADER_WORKERS in adjustments:
        return [f"{subject} with fewer loader workers"]
    return [f"{subject} after a resume in mid-epoch"] if Trait.MID_EPOCH in traits else []


def why_inexact(traits: Collection[str], adjustments: Adjustments, is_last: bool) -> list[str]:
    if is_last:
        return [_REASONS[trait] for trait in _AFTER_THE_LAST_STEP if trait in traits]
    reasons = [reason for trait, reason in _REASONS.items() if trait in traits]
    return why_draws_differ(traits, adjustments) + reasons


def traits_left(traits: Collection[str], reports: Collection[StateRestored]) -> set[str]:
    if not all(each.has_census for each in reports):
        return {*traits, Trait.NO_CENSUS}
    if not all(each.has_position for each in reports):
        return {*traits, Trait.NO_POSITION} - _MENDED_BY_CENSUS
    return {*traits} - _MENDED_BY_CENSUS - _MENDED_BY_POSITION


def verdict(reasons: Collection[str], is_deterministic: bool = True) -> str:
    if reasons:
        return f"may not be exact: {'; '.join(reasons)}"
    return "exact" if is_deterministic else "same state and data, on kernels that vary in rounding"


def _steps(first: int, last: int) -> str:
    return f"steps {first} to {last}" if last > first else f"step {first}"


def redone_line(reports: Collection[StepsRedone]) -> str | None:
    """Of the steps that every rank had taken before."""
    with_data = min((x.other_data_at for x in reports if x.other_data_at), default=None)
    with_loss = min(
        (x for x in reports if x.other_loss_at), key=lambda x: x.other_loss_at or 0, default=None
    )
    at, losses = (with_loss.other_loss_at or 0, with_loss.losses) if with_loss else (0, [])
    other_loss = f"loss is {losses[1]}, and was {losses[0]}" if losses else ""
    saw_data = any(each.saw_data for each in reports)
    if with_loss and with_loss.is_deterministic and not (with_data and with_data <= at):
        how = "its data is the same, and its arithmetic is not" if saw_data else "we saw no data"
        return f"step {at} did not come out as before: {how} (the {other_loss})"
    if with_data:
        return f"step {with_data} did not come out as before: its data differs"
    if not all(each.steps for each in reports):
        return None
    first, last = max(x.steps[0] for x in reports), min(x.steps[1] for x in reports)
    if first > last:
        return None
    if not with_loss and all(each.saw_loss for each in reports):
        return f"{_steps(first, last)} came out as before"
    rounding = f"; step {at}'s {other_loss}, on kernels that vary in rounding" * bool(with_loss)
    return f"{_steps(first, last)} had the same data as before{rounding}" if saw_data else None


def why_loop_cannot_resume(
    history: History, hints: ScriptHints, has_checkpoint_dir: bool
) -> str | None:
    if set(history.calls) != {LOOP_CALL} or has_checkpoint_dir or history.loop_checkpoints():
        return None
    if not (hints.saves_state or history.candidates(LOOP_CALL)):
        return "it uses neither the Trainer nor save_state, and --checkpoint-dir is not set"
    if not hints.loop_can_resume:
        return "the script has no resume flag that we know; name one with --resume-flag=FLAG"
    return None


def has_second_chance(
    history: History, hints: ScriptHints, has_checkpoint_dir: bool, retries: int | None
) -> bool:
    """Whether an attempt that we ended now could be followed by one that resumes it."""
    is_lost_loop = why_loop_cannot_resume(history, hints, has_checkpoint_dir)
    return not (history.passive_reason or is_lost_loop or retries == 0)


def obstacle_to_restart(
    history: History,
    hints: ScriptHints,
    *,
    is_in_view: bool,
    has_unrecorded_checkpoint: bool,
    has_good_checkpoint: bool,
    has_checkpoint_dir: bool,
    retries_were_asked_for: bool,
    is_before_first_safety_save: bool = False,
) -> str | None:
    if history.passive_reason:
        return history.passive_reason
    if retries_were_asked_for:
        return None
    reason = why_loop_cannot_resume(history, hints, has_checkpoint_dir)
    if is_before_first_safety_save and not history.candidates(LOOP_CALL):
        reason = None  # so little has been trained, and nothing that was saved is trained over
    if not is_in_view and not has_checkpoint_dir:
        reason = "no rank reported in"
    elif has_unrecorded_checkpoint and not history.calls and not has_checkpoint_dir:
        reason = "it has saved checkpoints, in a training that we did not see"
    elif not has_good_checkpoint:
        warned = {
            call
            for call, ranks in history.calls.items()
            if any(r.cannot_resume for r in ranks.values())
        }
        problems = (save.problem for save in history.saves.values() if save.call not in warned)
        if problem := next(filter(None, problems), None):
            reason = f"its checkpoints cannot be resumed ({problem})"
    return reason and f"{reason}; --retries N would start it again from step 0"
