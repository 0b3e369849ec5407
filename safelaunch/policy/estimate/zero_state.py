"""What DeepSpeed keeps on the host from step to step (stage_1_and_2.py and stage3.py)."""

import math

from safelaunch.policy.estimate import weights
from safelaunch.policy.estimate.amounts import (
    ADAM_MOMENTS,
    FLOAT32_BYTES,
    HALF_BYTES,
    Amounts,
    pinned,
)
from safelaunch.policy.estimate.terms import NOTHING, POSSIBLY, PROBABLY, Span, Term, exactly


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
