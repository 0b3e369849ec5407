"""DeepSpeed, in every ZeRO stage: the state that it keeps on the host, and what each phase adds."""

import math

from safelaunch.plan.policy import common as weights
from safelaunch.plan.policy.amounts import ADAM_MOMENTS, FLOAT32_BYTES, HALF_BYTES, Amounts, pinned
from safelaunch.plan.policy.terms import (
    NOTHING,
    POSSIBLY,
    PROBABLY,
    Phases,
    Span,
    Term,
    exactly,
    fullest,
    scaled,
)
from safelaunch.protocol import Phase
from safelaunch.sizes import GIB

# We cannot see the GPUs from a login node. This is an A100's smaller size.
ASSUMED_DEVICE_BYTES = 40 * GIB
_FLOAT64_BYTES = 8
_MOST_LIVE_PARAMETERS = 10**9  # the default of `stage3_max_live_parameters`


class ZeroState:
    """Sizes are for the whole node, unless they are said to be a rank's."""

    def __init__(self, amounts: Amounts) -> None:
        self.amounts = amounts
        job, engine = amounts.job, amounts.engine
        self.stage = engine.zero_stage
        self.on_cpu = job.training.on_cpu
        is_half = engine.precision or job.training.mixed_precision
        self.width = exactly(HALF_BYTES) if is_half else amounts.width
        if not is_half and not job.training.uses_trainer:  # the script may turn it on
            self.width = self.width.at_most(Span(HALF_BYTES, math.inf, math.inf))
        self.trainable_size = amounts.trainable * self.width
        self.frozen_size = amounts.frozen_size_at(self.width)
        self.weights_size = self.trainable_size + self.frozen_size

        self.rank_parameters = amounts.trainable * (1 / job.world_size if self.stage else 1)
        self.node_parameters = self.rank_parameters * amounts.ranks
        # The optimizer's flat tensors: one for each sub-group in stage 3, else one in all.
        self.block_parameters = self.rank_parameters
        if self.stage == 3:
            self.block_parameters = self.rank_parameters.at_most(engine.sub_group_size)
        self.swaps = self.stage == 3 and engine.optimizer_offload == "nvme"
        self.offloads = bool(engine.optimizer_offload) and not self.swaps
        self._pins_by_default = not job.older_than("deepspeed", 0, 19, 5)

    def _pins(self, stated: bool | None) -> bool:
        return not self.on_cpu and (self._pins_by_default if stated is None else stated)

    def _rounding(self, block_size: Span) -> Span:
        """What pinning adds to one block."""
        if not self._pins(self.amounts.engine.pins_optimizer):
            return NOTHING
        extra = pinned(block_size).likely - block_size.likely
        return Span(0, extra, extra if self.amounts.model.exact else block_size.high)

    def _pinning(self) -> Span:
        whole_blocks, rest = divmod(
            self.rank_parameters.likely, max(self.block_parameters.likely, 1)
        )
        float32_tensor = self._rounding(self.block_parameters * FLOAT32_BYTES) * whole_blocks
        float32_tensor += self._rounding(exactly(rest * FLOAT32_BYTES))
        # Master weights and their gradients, then the one 16-bit buffer.
        return (
            float32_tensor * 2 + self._rounding(self.rank_parameters * self.width)
        ) * self.amounts.ranks

    def before_first_step(self) -> list[Term]:
        amounts, parameters = self.amounts, self.node_parameters
        if self.swaps:
            buffers = self.block_parameters * FLOAT32_BYTES * amounts.engine.nvme_optimizer_buffers
            return [
                Term("buffers for the optimizer on NVMe", buffers * amounts.ranks),
                Term("offloaded gradients", parameters * self.width),
            ]
        if self.offloads:
            share = amounts.engine.offloaded_share if self.stage == 3 else 1
            staging = parameters * self.width  # of gradients in stage 3, else of updated weights
            if self.stage < 3 and amounts.job.older_than("deepspeed", 0, 17):
                staging *= POSSIBLY  # these have none, but torch may make one to convert in
            accumulates = amounts.training.accumulates
            summed = Span(0, 0.5, 1) if accumulates is None else exactly(accumulates)
            return [
                Term("offloaded float32 weights", parameters * FLOAT32_BYTES * share),
                Term("offloaded gradients", parameters * FLOAT32_BYTES * share),
                Term("the offload's staging buffer", staging),
                Term("accumulated gradients", parameters * self.width * summed * (self.stage < 3)),
                Term("pinned blocks, rounded up to powers of two", self._pinning()),
            ]
        if not self.on_cpu:
            return []
        aliased = self.stage in (0, 3) and self.width.likely == FLOAT32_BYTES
        return [
            Term("float32 weights", parameters * FLOAT32_BYTES * (not aliased)),
            Term("gradients", parameters * self.width * (self.stage == 3)),
        ]

    def moments(self) -> list[Term]:
        size = self.node_parameters * FLOAT32_BYTES
        if self.offloads:  # accelerate puts DeepSpeed's CPU Adam in the place of any optimizer
            share = self.amounts.engine.offloaded_share if self.stage == 3 else 1
            return [Term("offloaded optimizer state", size * ADAM_MOMENTS * share)]
        on_host = self.on_cpu and not self.swaps
        return [Term("optimizer state", size * self.amounts.moments)] if on_host else []

    def weights(self) -> list[Term]:
        amounts, engine, ranks = self.amounts, self.amounts.engine, self.amounts.ranks
        if engine.parameter_offload == "nvme":
            kept = self.rank_parameters.at_most(engine.nvme_parameters_in_cpu)
            size = (kept + PROBABLY * engine.nvme_parameter_buffers) * self.width * ranks
            return [Term("buffers for the weights on NVMe", size)]
        if self.stage == 3 and self.on_cpu:
            return [Term("sharded weights", self.weights_size * amounts.node_share)]
        if engine.parameter_offload:
            # Trained weights move into one block that is always pinned. Their first, pinned
            # homes go back to torch's cache of pinned blocks, not to the system.
            size = pinned(self.rank_parameters * self.width) * ranks
            first_homes = POSSIBLY * self.trainable_size * self._pins(engine.pins_parameters)
            others = (self.frozen_size + first_homes) * self.pinning_of_weights()
            return [Term("offloaded weights", size + others * amounts.node_share)]
        if not self.on_cpu:
            return []
        # The first broadcast writes to the mapped weights of every rank but the sender.
        written = PROBABLY * (ranks - 1) * (not weights.is_shared(amounts))
        cast = self.width.likely != amounts.width.likely
        holders = (
            (weights.private_share(amounts) * ranks)
            .at_least(written)
            .at_least(PROBABLY * ranks * cast)
        )
        return [
            Term("trained weights", self.trainable_size * ranks),
            Term("frozen weights", self.frozen_size * holders),
        ]

    def pinning_of_weights(self) -> Span:
        if not self._pins(self.amounts.engine.pins_parameters):
            return exactly(1)
        return self.amounts.pinning_by_tensor(self.width.likely)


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
    if amounts.is_low_memory:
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


def _gathered_on_heap(state: ZeroState) -> Span:
    """Stage 3 on the CPU gathers weights anew at each step, and malloc keeps the small blocks."""
    amounts, width = state.amounts, state.width.likely
    size = min(amounts.heap_size(width), _MOST_LIVE_PARAMETERS * width) * amounts.ranks
    return PROBABLY * size * (state.stage == 3 and state.on_cpu)


def _in_a_step(state: ZeroState) -> list[Term]:
    """On a GPU, none of this is on the host."""
    if not state.on_cpu:
        return []
    amounts, ranks = state.amounts, state.amounts.ranks
    gradients = state.node_parameters * state.width
    largest = amounts.trainable.at_most(amounts.largest_tensor) * PROBABLY * ranks
    # Stage 3 takes the norm of a rank's part of a gradient, and the others that of all of it.
    normed = _FLOAT64_BYTES / (amounts.job.world_size if state.stage == 3 else 1)
    backward = [
        Term("the largest gradient, reduced and normed", largest * (state.width * 2 + normed))
    ]
    if state.stage == 3:  # the large ones are released before the largest gradient is reduced
        live = amounts.parameters.at_most(_MOST_LIVE_PARAMETERS) * state.width * PROBABLY * ranks
        large = PROBABLY * max(live.high - _gathered_on_heap(state).likely, 0)
        backward = fullest(backward, [Term("gathered weights", large.at_most(live))])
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
    if amounts.is_low_memory and (state.stage < 3 or amounts.engine.gathers_on_save):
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


def zero_phases(amounts: Amounts) -> Phases:
    state = ZeroState(amounts)
    heap: list[Term] = []
    if state.on_cpu and (amounts.trains_all or state.stage == 3):
        size = PROBABLY * amounts.heap_size(state.width.likely) * amounts.ranks
        heap = [Term("freed memory that malloc keeps", size)]
    ready = state.weights() + state.before_first_step() + heap
    stepped = ready + state.moments()
    if amounts.job.older_than("deepspeed", 0, 13, 2):  # these take a step while they set up
        ready = stepped
    resumed = stepped
    stepped = [*stepped, Term("gathered weights that malloc keeps", _gathered_on_heap(state))]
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
        Phase.RESUME: resumed if amounts.is_low_memory else ready + _reading(state),
        Phase.TRAIN: [*stepped, *_in_a_step(state), forked],
        Phase.EVALUATE: [*stepped, forked],
        Phase.SAVE: [*stepped, *saving, forked],
        Phase.FINAL: stepped + fullest(scaled(saving_weights, PROBABLY), weights.merged(amounts)),
    }
