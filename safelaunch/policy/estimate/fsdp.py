"""FSDP 1 and 2, as accelerate drives them. From their source: no run of ours has checked this."""

from safelaunch.policy.estimate import weights
from safelaunch.policy.estimate.amounts import FLOAT32_BYTES, Amounts
from safelaunch.policy.estimate.terms import (
    NOTHING,
    POSSIBLY,
    PROBABLY,
    Phases,
    Span,
    Term,
    fullest,
    scaled,
)
from safelaunch.protocol import Phase


def _loaded(amounts: Amounts) -> list[Term]:
    share = weights.private_share(amounts)
    if amounts.bits and amounts.engine.loads_sharded:  # quantised on the GPU, then moved back
        share = PROBABLY
    elif not (weights.is_shared(amounts) or amounts.job.loading.to_device):
        # Some releases of transformers 5 fill a private copy even of weights that they could map.
        share = share.at_least(PROBABLY)
    if not amounts.engine.loads_sharded:
        return weights.held(amounts, share, amounts.ranks)
    if amounts.job.older_than("transformers", 5):
        size = amounts.weights_size * weights.copies_per_rank(amounts) * share
        others = POSSIBLY * size * (amounts.ranks - 1)
        return [Term("weights on rank 0", size), Term("weights on the other ranks", others)]
    # transformers 5 loads on every rank in spite of `cpu_ram_efficient_loading`.
    return weights.held(amounts, share, Span(1, amounts.ranks, amounts.ranks))


def phases(amounts: Amounts) -> Phases:
    engine = amounts.engine
    trainable = amounts.trainable_size
    upcast = NOTHING
    if amounts.training.mixed_precision and amounts.width.likely < FLOAT32_BYTES:
        trainable = trainable.at_least(PROBABLY * amounts.trainable * FLOAT32_BYTES)
        if engine.fsdp_version == 2:  # before sharding, so on the host
            holders = 1 if engine.loads_sharded else amounts.ranks
            upcast = PROBABLY * amounts.trainable * (FLOAT32_BYTES - amounts.width.likely) * holders
    whole = trainable + amounts.frozen_size
    optimizer = trainable * amounts.moments

    offloaded = amounts.node_share * bool(engine.parameter_offload)
    pinning = amounts.pinning_by_tensor(amounts.width.likely)
    shards = [Term("offloaded weights, pinned", whole * pinning * offloaded)]
    stepped = [
        *shards,
        Term("offloaded gradients, pinned", trainable * pinning * offloaded),
        Term("offloaded optimizer state", optimizer * offloaded),
    ]

    saved_optimizer = optimizer * amounts.training.saves_optimizer
    if engine.gathers_on_save:
        gathered = [Term("the full state dict on rank 0", whole)]
        saving = fullest(gathered, [Term("the full optimizer state on rank 0", saved_optimizer)])
        saving = scaled(saving, weights.saving_certainty(amounts))
        readers = amounts.ranks if engine.fsdp_version == 1 else 1
        reading = fullest(
            [Term("the checkpoint's weights", PROBABLY * trainable * readers)],
            [Term("the checkpoint's optimizer state", PROBABLY * optimizer)],
        )
        if amounts.is_light:
            gathered = saving = [weights.piece_being_saved(amounts)]
        if amounts.is_light and engine.fsdp_version == 2:
            reading = [*stepped[len(shards) :], *gathered]
        elif amounts.is_light:  # the files are mapped, but FSDP1 scatters copies of the optimizer's
            reading = [Term("the checkpoint's optimizer state", PROBABLY * optimizer)]
    else:
        gathered = [Term("the full state dict on rank 0", POSSIBLY * whole)]
        shard = trainable.at_least(saved_optimizer) * PROBABLY * amounts.node_share
        saving = reading = [Term("host copies of the checkpoint's shards", shard)]

    loaded = _loaded(amounts)
    only_rank_0_reads = engine.loads_sharded and amounts.job.older_than("transformers", 5)
    reading_ranks = 1 if only_rank_0_reads else weights.loading_ranks(amounts)
    return {
        Phase.LOAD: [*loaded, weights.in_transit(amounts, reading_ranks)],
        Phase.SETUP: fullest(
            [*loaded, Term("trained weights cast to float32", upcast), *scaled(shards, PROBABLY)],
            shards,
        ),
        Phase.RESUME: shards + reading,
        Phase.TRAIN: stepped,
        Phase.SAVE: stepped + saving,
        Phase.FINAL: stepped + fullest(scaled(gathered, PROBABLY), weights.merged(amounts)),
    }
