"""DeepSpeed, in every ZeRO stage: what each phase adds to the state that it keeps."""

from safelaunch.policy.estimate import weights
from safelaunch.policy.estimate.amounts import ADAM_MOMENTS, FLOAT32_BYTES, Amounts
from safelaunch.policy.estimate.terms import (
    POSSIBLY,
    PROBABLY,
    Phases,
    Span,
    Term,
    fullest,
    scaled,
)
from safelaunch.policy.estimate.zero_state import ZeroState
from safelaunch.protocol import Phase
from safelaunch.sizes import GIB

# We cannot see the GPUs from a login node. This is an A100's smaller size.
ASSUMED_DEVICE_BYTES = 40 * GIB
_FLOAT64_BYTES = 8
_MOST_LIVE_PARAMETERS = 10**9  # the default of `stage3_max_live_parameters`


def _loaded(state: ZeroState) -> list[Term]:
    amounts, engine = state.amounts, state.amounts.engine
    whole = weights.held(amounts, weights.private_share(amounts), amounts.ranks)
    if state.stage < 3 or engine.loads_sharded is False or amounts.bits:
        return whole
    on_host = state.on_cpu or engine.parameter_offload == "cpu"
    size = amounts.parameters * state.width * weights.copies_per_rank(amounts) * on_host
    sharded = [Term("sharded weights", size * state.pinning_of_weights() * amounts.node_share)]
    return sharded if engine.loads_sharded else fullest(sharded, scaled(whole, PROBABLY))


def _flattening(state: ZeroState) -> list[Term]:
    """Stages 1 and 2 flatten the trained weights on the host when the GPU lacks the room."""
    amounts = state.amounts
    if state.stage not in (1, 2) or state.on_cpu:
        return []
    lacks_room = state.weights_size.likely + state.trainable_size.likely > ASSUMED_DEVICE_BYTES
    happens = PROBABLY if lacks_room or amounts.job.older_than("deepspeed", 0, 18, 7) else POSSIBLY
    if amounts.is_light:
        return [
            Term(
                "two copies of the weights on one rank at a time",
                state.trainable_size * 2 * happens,
            )
        ]
    size = state.trainable_size * 2 * amounts.ranks * happens
    return [Term("two copies of the weights on each rank, to flatten them", size)]


def _cast(state: ZeroState) -> list[Term]:
    """The engine casts a model to 16 bits before it moves it, so even a mapped one."""
    amounts = state.amounts
    precision = amounts.engine.precision or amounts.training.mixed_precision or amounts.dtype
    sharded = state.stage == 3 and amounts.engine.loads_sharded
    if precision == amounts.dtype or sharded or amounts.job.loading.to_device:
        return []
    return [Term(f"weights cast to {precision}", state.weights_size * PROBABLY * amounts.ranks)]


def _in_a_step(state: ZeroState) -> list[Term]:
    """On a GPU, none of this is on the host."""
    if not state.on_cpu:
        return []
    amounts, ranks = state.amounts, state.amounts.ranks
    gradients = state.node_parameters * state.width
    largest = amounts.trainable.at_most(amounts.largest_tensor) * PROBABLY * ranks
    backward = [
        Term(
            "the largest gradient, reduced and normed", largest * (state.width * 2 + _FLOAT64_BYTES)
        )
    ]
    if state.stage == 3:
        live = amounts.parameters.at_most(_MOST_LIVE_PARAMETERS) * state.width * PROBABLY * ranks
        backward.append(Term("gathered weights", live))
    elif state.stage < 2:
        backward.append(Term("gradients", state.trainable_size * ranks))
    if state.offloads or state.swaps:
        return backward
    if state.stage == 2:
        backward.append(Term("gradients", gradients))
    converts = state.width.likely < FLOAT32_BYTES
    flat = state.block_parameters * (state.width + FLOAT32_BYTES * converts) * PROBABLY * ranks
    stepping = [
        Term("gradients", gradients * (state.stage < 3)),
        Term("gradients, flattened for the optimizer", flat),
    ]
    return fullest(backward, stepping)


def _saving_weights(state: ZeroState) -> list[Term]:
    amounts = state.amounts
    if amounts.is_light and (state.stage < 3 or amounts.engine.gathers_on_save):
        return [weights.piece_being_saved(amounts)]
    if state.stage < 3:
        clones = not amounts.job.older_than("deepspeed", 0, 9, 3)
        size = state.weights_size * amounts.ranks * clones
        return [Term("a host copy of all the weights on each rank, to save them", size)]
    if not amounts.engine.gathers_on_save:
        return []
    # From version 5, transformers leaves the frozen weights out for PEFT.
    with_frozen = amounts.job.older_than("transformers", 5) or not amounts.training.lora
    size = state.trainable_size + state.frozen_size * PROBABLY * with_frozen
    return [Term("the weights gathered on rank 0", size)]


def _saving_optimizer(state: ZeroState) -> list[Term]:
    """torch.save brings one tensor at a time from the GPU."""
    amounts = state.amounts
    if state.on_cpu or amounts.engine.optimizer_offload or not amounts.training.saves_optimizer:
        return []
    size = state.block_parameters * FLOAT32_BYTES * amounts.ranks * PROBABLY
    return [Term("optimizer state on its way to disk", size)]


def _reading(state: ZeroState) -> list[Term]:
    amounts = state.amounts
    optimizer = state.node_parameters * FLOAT32_BYTES * (amounts.moments + 1) * (not state.swaps)
    model = state.trainable_size * amounts.ranks * (state.stage < 3)
    return fullest(
        [Term("the checkpoint's weights, on each rank", model * PROBABLY)],
        [
            Term(
                "the checkpoint's optimizer state",
                optimizer * PROBABLY,
            )
        ],
    )


def phases(amounts: Amounts) -> Phases:
    state = ZeroState(amounts)
    heap: list[Term] = []
    if state.on_cpu and (amounts.trains_all or state.stage == 3):
        size = PROBABLY * amounts.heap_size(state.width.likely) * amounts.ranks
        heap = [Term("freed memory that malloc keeps", size)]
    ready = state.weights() + state.before_first_step() + heap
    stepped = ready + state.moments()
    if amounts.job.older_than("deepspeed", 0, 13, 2):  # these take a step while they set up
        ready = stepped
    on_host = state.on_cpu or state.offloads
    block = state.block_parameters * FLOAT32_BYTES * amounts.ranks * on_host * Span(0, 1, 2)
    # Pinned memory is not inherited by a fork.
    rewritten = state.node_parameters * FLOAT32_BYTES * ADAM_MOMENTS * on_host
    forked = weights.copied_for_workers(
        amounts, rewritten * (PROBABLY if state.on_cpu else POSSIBLY)
    )

    loaded = _loaded(state)
    sharded = state.stage == 3 and amounts.engine.loads_sharded
    reading_ranks = 1 if sharded else weights.loading_ranks(amounts)
    saving_weights = _saving_weights(state)
    if saving_weights and amounts.job.older_than("transformers", 5):
        # The safetensors of that time copies a shard even when it is on the host already.
        saving_weights.append(weights.shard_being_saved(amounts, state.trainable_size))
    saving = fullest(
        scaled(saving_weights, weights.saving_certainty(amounts)), _saving_optimizer(state)
    )
    return {
        Phase.LOAD: [
            *loaded,
            weights.in_transit(amounts, reading_ranks),
            *(heap if sharded else []),
        ],
        Phase.SETUP: fullest(
            loaded,
            _cast(state),
            _flattening(state),
            [*ready, Term("a block of the optimizer being built", block)],
        ),
        Phase.RESUME: stepped if amounts.is_light else ready + _reading(state),
        Phase.TRAIN: [*stepped, *_in_a_step(state), forked],
        Phase.SAVE: [*stepped, *saving, forked],
        Phase.FINAL: stepped + fullest(scaled(saving_weights, PROBABLY), weights.merged(amounts)),
    }
