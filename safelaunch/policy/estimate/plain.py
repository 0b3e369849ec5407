"""One process, or DDP."""

from safelaunch.policy.estimate import weights
from safelaunch.policy.estimate.amounts import Amounts
from safelaunch.policy.estimate.terms import PROBABLY, Phases, Span, Term, fullest
from safelaunch.protocol import Phase
from safelaunch.sizes import MIB

_BROADCAST_BYTES = 2 * 250 * MIB  # DDP's first broadcast has two buckets in flight


def _on_gpu(amounts: Amounts) -> Phases:
    turns = weights.loading_ranks(amounts)  # a turn lasts until the copy has left the host
    loaded = weights.held(amounts, weights.private_share(amounts), turns)
    saving = [weights.shard_being_saved(amounts, amounts.trainable_size)]
    # With several ranks, the Trainer reads the optimizer straight onto each GPU.
    optimizer = amounts.trainable_size * amounts.moments * (amounts.job.world_size == 1)
    return {
        Phase.LOAD: [*loaded, weights.in_transit(amounts, turns)],
        Phase.SETUP: loaded,
        Phase.RESUME: fullest(
            [Term("the checkpoint's weights", PROBABLY * amounts.trainable_size * amounts.ranks)],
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
    return {
        Phase.LOAD: [*loaded, weights.in_transit(amounts, weights.loading_ranks(amounts))],
        Phase.SETUP: model + fullest([Term("DDP's broadcast buffers", broadcast)], [buckets]),
        Phase.RESUME: [*stepped, Term("the checkpoint, as read", trainable * Span(0, 0, 2))],
        Phase.TRAIN: [*stepped, Term("gradients", trainable), forked],
        Phase.SAVE: [*stepped, freed, forked],
        Phase.FINAL: [*stepped, freed, *weights.merged(amounts)],
    }


def phases(amounts: Amounts) -> Phases:
    return _on_cpu(amounts) if amounts.training.on_cpu else _on_gpu(amounts)
