"""One `Trainer.evaluation_loop()` call: projects what it will gather, and says what drives that."""

from collections.abc import Callable
from typing import Any

from transformers import trainer_pt_utils

from safelaunch.agent import patches
from safelaunch.agent.evaluation import settings
from safelaunch.agent.evaluation.gatherer import Gatherer
from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.files import absolute
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.memory import GatherInFile, Gathering, MayHelp

_ASK_AGAIN_AT = 1.125  # times the size at the last question: about six a doubling

_has_run_out = False


class _Evaluation:
    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer = trainer
        self._batches: int | None = None
        with suppress(Exception):  # a stream has none
            self._batches = len(loader)
        self._gatherers: list[Gatherer] = []
        self._file: GatherInFile | None = None
        self._asked_at_bytes = self._tokens = self._joined = 0
        self._is_generating = False
        self._advice: list[str] = []

    def make_container(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        container = original(*args, **kwargs)
        if type(container) is not trainer_pt_utils.EvalLoopContainer:  # the script's, or ours
            return container
        self._gatherers.append(Gatherer(container, self._find_file, self._note_joined))
        return self._gatherers[-1]

    def _projected_bytes(self, gatherer: Gatherer) -> int:
        """For data with no length: as many batches again."""
        batches = max(self._batches or 2 * gatherer.batches, gatherer.batches)
        return gatherer.size_bytes * batches // max(1, gatherer.batches)

    def _find_file(self) -> GatherInFile | None:
        gatherers = self._gatherers
        size_bytes = sum(each.size_bytes for each in gatherers)
        if self._file is None and size_bytes >= self._asked_at_bytes * _ASK_AGAIN_AT:
            self._asked_at_bytes = size_bytes
            arguments = self._trainer.args
            is_on_host = arguments.device.type == "cpu" or arguments.eval_accumulation_steps == 1
            request = Gathering(
                projected_bytes=sum(map(self._projected_bytes, gatherers)),
                held_bytes=size_bytes * is_on_host,
                batch_bytes=sum(each.last_batch_bytes for each in gatherers),
                output_folder=absolute(arguments.output_dir),
                has_run_out=_has_run_out,
            )
            self._file = link.ask(request, GatherInFile)
            if self._file and self._file.notice:
                link.notice(self._file.notice)
        return self._file

    def predict(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with best_effort(Feature.EVALUATION_ADVICE):
            trainer, gatherers = self._trainer, self._gatherers
            self._tokens = max(self._tokens, settings.tokens_in_a_row(*args, *kwargs.values()))
            only_loss = args[2] if len(args) > 2 else kwargs.get("prediction_loss_only")
            self._is_generating = settings.generates(trainer, only_loss)
            in_ram_bytes = sum(each.size_bytes for each in gatherers if not each.is_in_file)
            on_batch = settings.advice_on_a_batch(trainer, self._tokens, self._is_generating)
            on_all = settings.advice_on_predictions(trainer, in_ram_bytes, self._is_generating)
            # What was found to fit is unlikely to be the cause.
            self.advise(on_all + on_batch if self._file else on_batch + on_all)
        return original(*args, **kwargs)

    def _note_joined(self) -> None:
        """`compute_metrics` comes after the last."""
        self._joined += 1
        if self._joined == len(self._gatherers):
            with best_effort(Feature.EVALUATION_ADVICE):
                size_bytes = sum(each.size_bytes for each in self._gatherers)
                advice = settings.advice_on_metrics(self._trainer, size_bytes, self._is_generating)
                self.advise(advice)

    def let_go(self) -> None:
        """They refer back to us, and the arrays must not wait for the garbage collector."""
        self._gatherers.clear()

    def advise(self, advice: list[str]) -> None:
        if advice != self._advice:
            self._advice = advice
            link.tell(MayHelp(advice))


def note_earlier_shortage() -> None:
    """An earlier attempt ran out of RAM in an evaluation, so ours are not trusted to fit."""
    global _has_run_out
    _has_run_out = True


def evaluation_loop(
    original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    link.claim_rank()
    evaluation = _Evaluation(trainer, args[0] if args else kwargs.get("dataloader"))
    with (
        patched(patches.EVALUATION_CONTAINER, evaluation.make_container),
        patched(patches.PREDICTION_STEP, evaluation.predict, on=trainer),
    ):
        try:
            output = original(trainer, *args, **kwargs)
        finally:
            evaluation.let_go()
    evaluation.advise([])  # after an exception it stays: that may be the allocator's
    return output
