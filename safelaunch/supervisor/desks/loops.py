"""Hand-written loops: sees that the script loads the checkpoint that we handed it."""

from pathlib import Path

from safelaunch.checkpoints.verify import step_of
from safelaunch.policy import exactness
from safelaunch.policy.records import LOOP_CALL, CallBegan, Saved
from safelaunch.policy.restart import why_loop_cannot_resume
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.training import LoadState, LoopBegins, StateToLoad, Trait
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.guard import DifferentJobError, adopt, check_same_job
from safelaunch.supervisor.naming import shown
from safelaunch.supervisor.server import Rank


class LoopDesk:
    def __init__(self, run: RunContext, handed: tuple[Saved, str] | None) -> None:
        self._run = run
        self._handed = handed
        self._began = False

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case LoadState():
                path = message.path or (self._handed[1] if self._handed else None)
                save = self._own_save(path)
                step = save.step if save else step_of(Path(path)) if path else None
                rank.answer(StateToLoad(path, step or 0, is_resume=save is not None))
            case LoopBegins():
                self._begin(rank, message)
                loaded = message.loaded_checkpoint
                save = self._own_save(loaded) if self._run.nodes.count > 1 else None
                start = save.mark if save else loaded and Path(loaded).name
                self._run.nodes.once_same(LOOP_CALL, start, lambda: rank.answer(Proceed()))
            case _:
                return False
        return True

    def _own_save(self, path: str | None) -> Saved | None:
        if self._handed and path == self._handed[1]:
            return self._handed[0]
        saves = (save for save in reversed(self._run.history.saves.values()) if save.path == path)
        return next(
            (s for s in saves if not s.is_adopted and self._run.vault.good_copy(s) == path), None
        )

    def _begin(self, rank: Rank, message: LoopBegins) -> None:
        run, loaded = self._run, message.loaded_checkpoint
        is_first_rank, self._began = not self._began, True
        recorded = next(iter(run.history.calls.get(LOOP_CALL, {}).values()), None)
        started_from = recorded.started_from if recorded else loaded
        save = self._own_save(loaded)
        if self._handed and save is None:
            save = self._handed[0]
            # With no way to resume, a restart from step 0 is what the user asked for.
            if Trait.UNSEEN_SAVE not in save.traits and run.hints.loop_can_resume:
                raise DifferentJobError(
                    f"stopping: the script loaded {shown(loaded) if loaded else 'no checkpoint'}, "
                    f"where this run's last good one is {shown(self._handed[1])}\n"
                    "name its resume flag with --resume-flag=FLAG, or start anew with --fresh"
                )
        elif recorded and save is None and loaded not in (None, started_from):
            raise DifferentJobError(
                f"stopping: the script loaded {shown(loaded or '')}, which is not this run's\n"
                "launch again with --fresh to start a new run from there"
            )
        record = CallBegan(LOOP_CALL, rank.number, message.description, [], started_from)
        accepted = check_same_job(run, record, save.path if save else None)
        if not is_first_rank:
            return
        if recorded is None and loaded:
            adopt(run, LOOP_CALL, loaded)
        if save and (loaded or Trait.UNSEEN_SAVE in save.traits):
            verdict = exactness.verdict(accepted + exactness.why_inexact(save.traits, {}, False))
            run.say(f"training resumes from {shown(loaded or save.path)}: {verdict}")
        elif reason := why_loop_cannot_resume(
            run.history, run.hints, bool(run.settings.checkpoint_dir)
        ):
            run.say(f"a retry could not resume this training: {reason}")
