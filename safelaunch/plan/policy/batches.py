"""What grows with a batch: a step's activations and logits, and an evaluation's predictions."""

from safelaunch.job.policy import Evaluation, Job, Training
from safelaunch.plan.policy.amounts import (
    FLOAT32_BYTES,
    LARGEST_HEAP_BLOCK_BYTES,
    Amounts,
    is_embedding,
    linear_layers,
)
from safelaunch.plan.policy.terms import PROBABLY, Span, Term, fullest

_TOKENS_WHEN_UNSTATED = Span(0, 128, 1024)
_LOGITS_IN_TRAINING = 3  # their softmax, its gradient, and theirs
_LOGITS_IN_EVALUATION = 2  # the logits and their softmax
# TRL scores a tile of tokens and vocabulary at a time. Without Triton, each operation on the tile
# makes another: this many are alive in its forward pass, and in its backward pass.
_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32768
_TILES_IN_EVALUATION, _TILES_IN_TRAINING = 5, 8
# Measured: between the blocks in use lie freed ones, of activations and of logits.
_HOLES_PER_BYTE, _HOLES_OF_LOGITS = 0.5, 3


def tokens_per_row(training: Training) -> Span:
    if not (length := training.sequence_length):
        return _TOKENS_WHEN_UNSTATED
    likely = min(length, _TOKENS_WHEN_UNSTATED.likely) if training.rows_fall_short else length
    return Span(0, likely, length)


def has_uncounted_predictions(job: Job) -> bool:
    evaluation = job.training.evaluation
    if evaluation is None or evaluation.is_mapped:
        return False
    return evaluation.gathers_logits and not evaluation.rows


def _vocabulary(amounts: Amounts) -> int:
    embeddings = (group for group in amounts.tensors if is_embedding(group) and group.shape)
    return max((g.shape[0] for g in embeddings), default=0) * amounts.training.predicts_tokens


def _logits_size(amounts: Amounts, tokens: Span) -> Span:
    return tokens * _vocabulary(amounts) * FLOAT32_BYTES


def _tiles_logits(job: Job) -> bool:
    return job.training.uses_trl and not job.older_than("trl", 1, 21)  # the oldest that was read


def _tile_size(amounts: Amounts, tokens: Span) -> Span:
    columns = min(_vocabulary(amounts), _TILE_VOCABULARY)
    return tokens.at_most(_TILE_TOKENS) * columns * FLOAT32_BYTES


def _if_on_heap(size: Span, block_size: Span) -> Span:
    """glibc maps large blocks, and gives them back when they are freed. It keeps the others."""
    return PROBABLY * size.likely * (block_size.likely <= LARGEST_HEAP_BLOCK_BYTES)


def _for_all_ranks(amounts: Amounts, name: str, size: Span, *, is_guess: bool) -> Term:
    return Term(name, size * amounts.ranks, is_guess)


class Step:
    """What a training step holds on the CPU. On a GPU, none of this is on the host."""

    def __init__(self, amounts: Amounts) -> None:
        self._amounts, training = amounts, amounts.training
        tokens = tokens_per_row(training) * training.batch_size * training.on_cpu
        matrices = linear_layers(amounts.tensors)
        hidden = tokens * amounts.width * max((min(each.shape) for each in matrices), default=0)
        # Autograd keeps about the input and the output of each matrix.
        values = sum(sum(group.shape) * group.count for group in matrices)
        self._activations = tokens * amounts.width * values
        if training.recomputes:  # one layer has them at a time, and the others keep their input
            layers = max((group.count for group in matrices), default=1)
            self._activations = self._activations * (1 / layers) + hidden * layers
        block, copies = _logits_size(amounts, tokens), _LOGITS_IN_TRAINING
        if _tiles_logits(amounts.job):
            block, copies = _tile_size(amounts, tokens), _TILES_IN_TRAINING
        self._logits = block * copies
        self._on_heap = _if_on_heap(self._activations, hidden)
        self._holes = self._on_heap * _HOLES_PER_BYTE
        self._holes += block.at_most(LARGEST_HEAP_BLOCK_BYTES) * _HOLES_OF_LOGITS

    def _term(self, name: str, size: Span) -> Term:
        is_guess = not self._amounts.training.length_is_known
        return _for_all_ranks(self._amounts, name, size, is_guess=is_guess)

    def at_its_peak(self) -> list[Term]:
        return [
            self._term("activations", self._activations),
            self._term("a batch's logits", self._logits),
            self._term("freed activations that malloc keeps", self._holes),
        ]

    def afterwards(self) -> Term:
        return self._term("freed activations that malloc keeps", self._on_heap + self._holes)


def in_an_evaluation(amounts: Amounts, evaluation: Evaluation) -> list[Term]:
    training, world_size = amounts.training, amounts.job.world_size
    length = PROBABLY * evaluation.length if evaluation.length else tokens_per_row(training)
    is_guess = not (evaluation.length or training.length_is_known)
    tokens = length * min(evaluation.batch_size, evaluation.rows or evaluation.batch_size)
    logits = _logits_size(amounts, tokens)

    def term(name: str, size: Span) -> Term:
        return _for_all_ranks(amounts, name, size, is_guess=is_guess)

    forward = logits * _LOGITS_IN_EVALUATION
    if _tiles_logits(amounts.job) and not evaluation.gathers_logits:
        forward = _tile_size(amounts, tokens) * _TILES_IN_EVALUATION
    forward *= training.on_cpu
    if not evaluation.gathers_logits:
        return [term("an evaluation batch's logits", forward)]
    # Every rank gets every rank's logits. gloo gathers them into a list, and then joins that.
    copies = 2 * world_size + 1 if training.on_cpu and world_size > 1 else world_size
    batch = forward.at_least(logits * copies)
    if evaluation.is_mapped:
        previous = logits * world_size * training.on_cpu
        return [term("an evaluation batch's logits", batch + previous)]
    gathered = _logits_size(amounts, length * (evaluation.rows or 0)).at_least(logits * world_size)
    name = "the evaluation's logits, gathered on each rank"
    if not training.on_cpu:
        return [term(name, gathered * (1 + evaluation.joins_on_host))]
    joining = [
        term("an evaluation batch's logits", _if_on_heap(batch, logits)),
        term("a copy of the gathered logits, as a batch is joined to them", gathered),
    ]
    scoring = [term("an evaluation batch's logits", batch)]
    return [term(name, gathered), *fullest(scoring, joining * evaluation.joins_on_host)]
