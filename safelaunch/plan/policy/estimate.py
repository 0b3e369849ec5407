"""Host RAM on one node in each phase of a job, as sums of named terms with bounds.

The largest terms, in bytes on a GPU node in 16-bit training. P is parameters, T those trained and
N the node's ranks. Sharded terms divide by the number of nodes. On the CPU, what a GPU would hold
is added.

                  load and set-up           training           extra at a save    at a resume
    DDP           a copy a rank, or mapped  0                  one shard          the optimizer
    ZeRO-1, -2    the same; 4TN to flatten  0                  2PN                12T
      offloaded                             18T to 20T         2PN                4T
    ZeRO-3        0 with `zero.Init`        0                  2P to gather       12T
      offloaded   2P with parameters        18T, and that 2P   2P to gather       4T
      on NVMe                               2T and buffers     2P to gather       0
    FSDP          a copy a rank             0; 16T offloaded   4P, then 8T        8T; FSDP1: or 4TN

The low-memory paths cut the flattening to one rank's, a save's extra to about one tensor, and a
resume's to nothing, but for FSDP1's optimizer.
"""

from safelaunch.job.policy import Job, Model
from safelaunch.plan.policy import common as weights
from safelaunch.plan.policy.amounts import FLOAT32_BYTES, HALF_BYTES, Amounts
from safelaunch.plan.policy.common import common_phases
from safelaunch.plan.policy.terms import (
    NOTHING,
    POSSIBLY,
    PROBABLY,
    Phases,
    Span,
    Term,
    fullest,
    scaled,
)
from safelaunch.plan.policy.zero import zero_phases
from safelaunch.protocol import Phase
from safelaunch.remedies.row import Adjustments
from safelaunch.sizes import MIB

_BROADCAST_BYTES = 2 * 250 * MIB  # DDP's first broadcast has two buckets in flight


def _on_gpu(amounts: Amounts) -> Phases:
    turns = weights.loading_ranks(amounts)  # a turn lasts until the copy has left the host
    loaded = weights.held(amounts, weights.private_share(amounts), turns)
    saving = [weights.shard_being_saved(amounts, amounts.trainable_size)]
    # With several ranks, the Trainer reads the optimizer straight onto each GPU.
    optimizer = amounts.trainable_size * amounts.moments * (amounts.job.world_size == 1)
    # From 4.35 a checkpoint's weights are safetensors, which `load_file` maps.
    is_read = PROBABLY if amounts.job.older_than("transformers", 4, 35) else POSSIBLY
    return {
        Phase.LOAD: [*loaded, weights.in_transit(amounts, turns)],
        Phase.SETUP: loaded,
        Phase.RESUME: fullest(
            [Term("the checkpoint's weights", is_read * amounts.trainable_size * amounts.ranks)],
            [Term("the checkpoint's optimizer state", PROBABLY * optimizer)],
        ),
        Phase.SAVE: saving,
        Phase.FINAL: fullest(saving, weights.merged(amounts)),
    }


def _on_cpu(amounts: Amounts) -> Phases:
    ranks, trainable = amounts.ranks, amounts.trainable_size * amounts.ranks
    is_ddp = amounts.job.world_size > 1
    share = weights.private_share(amounts)
    loaded = weights.held(amounts, share, ranks)
    # Under DDP the Trainer's `to("cpu:0")` and the first broadcast copy even mapped weights.
    copies_all = is_ddp and not weights.is_shared(amounts)
    kept_share = share.at_least(PROBABLY) if copies_all else share
    references = PROBABLY * (amounts.job.loading.copies - 1)
    frozen = amounts.frozen_size + amounts.weights_size * references
    heap = share * amounts.heap_size(amounts.width.likely) * Span(0, 0.5, 1) * ranks * copies_all
    model = [
        Term("frozen weights", frozen * kept_share * ranks),
        Term("trained weights", trainable),
        weights.shared_copy(amounts),
        Term("freed memory that malloc keeps", heap),
    ]
    broadcast = amounts.weights_size.at_most(_BROADCAST_BYTES) * PROBABLY * ranks * copies_all
    buckets = Term("DDP's gradient buckets", trainable * PROBABLY * is_ddp)
    stepped = [*model, buckets, Term("optimizer state", trainable * amounts.moments)]
    forked = weights.copied_for_workers(amounts, trainable * Span(0, 1, 4))
    small_share = amounts.heap_size(amounts.width.likely) / amounts.weights_size.likely
    freed = Term("freed gradients that malloc keeps", trainable * PROBABLY * min(small_share, 1))
    autocasts = bool(amounts.training.mixed_precision) and amounts.width.likely > HALF_BYTES
    halves = amounts.parameters * HALF_BYTES * PROBABLY * ranks * autocasts
    cast = Term("autocast's 16-bit copy of the weights", halves)
    return {
        Phase.LOAD: [*loaded, weights.in_transit(amounts, weights.loading_ranks(amounts))],
        Phase.SETUP: model + fullest([Term("DDP's broadcast buffers", broadcast)], [buckets]),
        Phase.RESUME: [*stepped, Term("the checkpoint, as read", trainable * Span(0, 0, 2))],
        Phase.TRAIN: [*stepped, Term("gradients", trainable), cast, forked],
        Phase.EVALUATE: [*stepped, freed, forked],
        Phase.SAVE: [*stepped, freed, forked],
        Phase.FINAL: [*stepped, freed, *weights.merged(amounts)],
    }


def ddp_phases(amounts: Amounts) -> Phases:
    return _on_cpu(amounts) if amounts.training.on_cpu else _on_gpu(amounts)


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


def fsdp_phases(amounts: Amounts) -> Phases:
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
        if amounts.is_low_memory:
            gathered = saving = [weights.piece_being_saved(amounts)]
        if amounts.is_low_memory and engine.fsdp_version == 2:
            reading = [*stepped[len(shards) :], *gathered]
        elif (
            amounts.is_low_memory
        ):  # the files are mapped, but FSDP1 scatters copies of the optimizer's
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
        Phase.EVALUATE: stepped,
        Phase.SAVE: stepped + saving,
        Phase.FINAL: stepped + fullest(scaled(gathered, PROBABLY), weights.merged(amounts)),
    }


def estimate(job: Job, model: Model, adjustments: Adjustments) -> Phases:
    """With no adjustments, this is the job under the plain launcher."""
    amounts = Amounts(job, model, adjustments)
    if job.engine.name == "deepspeed":
        by_engine = zero_phases(amounts)
    elif job.engine.name == "fsdp" and not job.training.on_cpu:  # on CPU, accelerate drops it
        by_engine = fsdp_phases(amounts)
    else:
        by_engine = ddp_phases(amounts)
    is_absent = {Phase.SAVE: not job.training.saves, Phase.EVALUATE: not job.training.evaluation}
    return {
        phase: [term for term in terms + by_engine.get(phase, []) if term.size.high]
        for phase, terms in common_phases(amounts).items()
        if not is_absent.get(phase)
    }
