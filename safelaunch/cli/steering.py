"""What `status`, `save` and `stop` share: choosing a run, asking it, and waiting for its answer."""

import os
import pwd
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from safelaunch.cli.console import Console
from safelaunch.cli.parser import Parser, settings_of
from safelaunch.errors import SafelaunchError, UsageError
from safelaunch.journal.mailbox import post, read_status, withdraw
from safelaunch.journal.policy.liveness import BEAT_EVERY_S, CONFIRMING_BEATS, Liveness, patience_s
from safelaunch.journal.policy.status import Answer, Reply, Wish
from safelaunch.journal.watcher import Look, RunWatcher, pause
from safelaunch.protocol.debug import suppress
from safelaunch.report.journals import find_runs
from safelaunch.report.policy.standing import Standing, state_of
from safelaunch.report.standing import live_or_first, other_owner, outline_of, standing_of
from safelaunch.report.status import place_of, state_in_words

_SAY_WHY_AFTER_S = 3
_SAY_IT_IS_SILENT_AFTER_S = (CONFIRMING_BEATS + 1) * BEAT_EVERY_S
_OFFER_A_WAY_OUT_AFTER_S = 60
_UNHEARD_AFTER_S = 120  # NFS may show a folder as it was a minute ago


def _user(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"


def own_runs(wanted: str | None, state_folder: Path, environ: Mapping[str, str]) -> list[Path]:
    try:
        folders = find_runs(wanted, state_folder, environ)
    except UsageError as error:
        raise UsageError(str(error).replace("\n", "; ")) from error
    if own := [folder for folder in folders if other_owner(folder) is None]:
        return own
    owner = _user(other_owner(folders[0]) or 0)
    raise UsageError(f"run {folders[0].name} belongs to {owner}, who alone can see or steer it")


def choose_run(wish: Wish, description: str, argv: Sequence[str]) -> Standing:
    parser = Parser(wish.value, description, reads_journals=True)
    parser.add_run("the one live run here")
    arguments = parser.parse_args(argv)
    runs = live_or_first(own_runs(arguments.run, settings_of(arguments).state_dir, os.environ))
    if len(runs) > 1:
        first = f"{len(runs)} runs are live: name one, as in `safelaunch {wish.value} {runs[0].id}`"
        raise UsageError("\n".join([first, *(f"{run.id}  {place_of(run)}" for run in runs)]))
    return runs[0]


def by_hand(run: Standing) -> str:
    """How to end a run that `stop` cannot."""
    if run.launch is None:
        return "SIGTERM"
    if run.launch.slurm_job:
        return f"`scancel {run.launch.slurm_job}`"
    return f"`kill {run.launch.pid}` on {run.launch.host}"


class Request:
    """To the launch that has the run now. No later launch will obey it."""

    def __init__(self, run: Standing, wish: Wish) -> None:
        self.was_heard = False
        self._run, self._wish, self._folder = run, wish, Path(run.folder)
        self._history = outline_of(self._folder)
        self._watcher = RunWatcher()
        self._say = Console().say
        self._claim = self._look().claim[0]
        self._began_s = time.monotonic()
        self._path: Path | None = None

    def _look(self) -> Look:
        return self._watcher.look(self._folder, self._history)

    def _answer(self) -> Answer | None:
        if (status := read_status(self._folder, self._claim)) is None:
            return None
        try:
            self._path = self._path or post(self._folder, status.address, self._wish)
        except OSError as error:
            raise SafelaunchError(f"cannot write in {self._folder}: {error.strerror}") from error
        return status.answers.get(self._path.name)

    def _mind_silence(self, look: Look, waited_s: float) -> None:
        run = self._run
        if look.liveness is Liveness.LIVE and waited_s > _UNHEARD_AFTER_S:
            raise SafelaunchError(
                f"run {run.id} has not answered in {waited_s:.0f} s: it may be suspended, or run "
                f"an older safelaunch; {by_hand(run)} ends it"
            )
        if look.sighting and waited_s > _SAY_IT_IS_SILENT_AFTER_S:
            most_s = (
                _UNHEARD_AFTER_S if look.liveness is Liveness.LIVE else patience_s(look.sighting)
            )
            self._say(f"run {run.id} has yet to answer: waiting up to {most_s:.0f} s in all")

    def _wait(self) -> Answer | None:
        while True:
            look, waited_s = self._look(), time.monotonic() - self._began_s
            is_over = look.liveness is Liveness.DEAD or look.claim[0] != self._claim
            answer = self._answer() if self._path or not is_over else None
            self.was_heard |= answer is not None
            if answer and answer.reply is not Reply.WAITING:
                return answer
            if is_over:
                return None
            if answer and waited_s > _SAY_WHY_AFTER_S:
                self._say(f"waiting for {answer.text or 'the run, which is between two attempts'}")
            elif not self.was_heard:
                self._mind_silence(look, waited_s)
            if answer and self._wish is Wish.STOP and waited_s > _OFFER_A_WAY_OUT_AFTER_S:
                self._say(f"still waiting; if the job hangs, {by_hand(self._run)} ends it unsaved")
            pause()

    def wait(self) -> Answer | None:
        """None once the launch has ended."""
        try:
            return self._wait()
        except KeyboardInterrupt:
            if self._path and not self._withdraw():
                self._say(f"run {self._run.id} has the request, and will still {self._wish.value}")
            raise
        finally:
            self._withdraw()

    def _withdraw(self) -> bool:
        return self._path is not None and withdraw(self._path)

    def afterwards(self) -> Standing:
        """Raises if another launch has the run by now."""
        run = standing_of(self._folder)
        if (look := self._look()).claim[0] != self._claim and look.liveness.is_live:
            raise SafelaunchError(
                f"that launch of run {run.id} has ended, and another continues it"
            )
        return replace(run, state=state_of(run.outcome, is_live=False), silent_s=None)


def nothing_to_do(run: Standing, wish: Wish) -> str:
    return f"nothing to {wish.value}: run {run.id} {state_in_words(run)}"
