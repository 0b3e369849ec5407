"""What `from_pretrained` leaves in host RAM, and what it holds on the way."""

from safelaunch.policy.estimate.amounts import Amounts
from safelaunch.policy.estimate.processes import loader_workers
from safelaunch.policy.estimate.terms import ALWAYS, NOTHING, POSSIBLY, PROBABLY, Span, Term
from safelaunch.policy.remedies.table import CONCURRENT_LOADS, SHARE_WEIGHTS

_GB = 10**9


def is_shared(amounts: Amounts) -> bool:
    return bool(amounts.adjustments.get(SHARE_WEIGHTS)) and can_share(amounts)


def can_share(amounts: Amounts) -> bool:
    loads_sharded = amounts.engine.zero_stage == 3 and amounts.engine.loads_sharded
    return not (amounts.bits or amounts.job.loading.to_device or loads_sharded)


def loading_ranks(amounts: Amounts) -> int:
    return min(amounts.ranks, amounts.adjustments.get(CONCURRENT_LOADS, amounts.ranks))


def private_share(amounts: Amounts) -> Span:
    """1 where a rank's weights are its own, 0 where they are a file's pages or on the GPU."""
    job, model = amounts.job, amounts.model
    if is_shared(amounts) or (job.loading.to_device and not job.training.on_cpu):
        return NOTHING
    converts = amounts.dtype != model.stored_dtype
    sure = job.loading.dtype_known and model.stored_dtype is not None
    # transformers 5 stacks the experts of a layer into one new tensor.
    stacks_experts = any(".experts.0." in group.name for group in model.tensors)
    if not model.mappable or amounts.bits or (converts and sure):
        share = ALWAYS
    elif converts or stacks_experts or job.older_than("transformers", 5):
        share = PROBABLY
    else:
        share = NOTHING if sure else POSSIBLY
    return share * (PROBABLY if job.loading.to_device is None else ALWAYS)


def copies_per_rank(amounts: Amounts) -> Span:
    return Span(1, amounts.job.loading.copies, amounts.job.loading.copies)


def shared_copy(amounts: Amounts) -> Term:
    size = POSSIBLY * amounts.weights_size * is_shared(amounts)
    return Term("the shared weights, if no local disk has room", size)


def held(amounts: Amounts, share: Span, ranks: Span | int) -> list[Term]:
    size = amounts.weights_size * copies_per_rank(amounts) * share * ranks
    dtype = f"{amounts.bits}-bit" if amounts.bits else amounts.dtype
    name = f"{dtype} weights" + (", a copy for each rank" if amounts.ranks > 1 else "")
    return [Term(name, size), shared_copy(amounts)]


def in_transit(amounts: Amounts, ranks: int) -> Term:
    model = amounts.model
    # transformers maps `.bin` files from version 4.37.
    if model.pickled and (not model.mappable or amounts.job.older_than("transformers", 4, 37)):
        file_bytes = model.largest_file_bytes or min(amounts.weights_size.likely, 10 * _GB)
        return Term("a file of weights, read whole", PROBABLY * file_bytes * ranks)
    # Up to four threads convert a tensor each, unless it stays on the host as it is.
    moves = bool(amounts.job.loading.to_device) or is_shared(amounts)
    tensors = Span(0, moves, 4) * amounts.largest_tensor * amounts.width
    return Term("tensors being converted", tensors.at_most(amounts.weights_size) * ranks)


def shard_being_saved(amounts: Amounts, size: Span) -> Term:
    """safetensors brings a whole shard to the host before it writes."""
    shard_bytes = (5 if amounts.job.older_than("transformers", 5) else 50) * _GB
    return Term("a shard of weights being saved", size.at_most(shard_bytes) * Span(0, 1, 2))


def piece_being_saved(amounts: Amounts) -> Term:
    """All that a light save holds of the weights at one time."""
    return Term(
        "a tensor on its way to disk", amounts.width * amounts.largest_tensor * Span(0, 1, 2)
    )


def merged(amounts: Amounts) -> list[Term]:
    lora = amounts.training.lora
    size = amounts.parameters * amounts.width * Span(0, 1, amounts.ranks)
    return [Term("the model with its adapter merged in", size)] if lora and lora.merges else []


def saving_certainty(amounts: Amounts) -> Span:
    """A hand-written loop may save in another way, or not at all."""
    return ALWAYS if amounts.training.uses_trainer else PROBABLY


def copied_for_workers(amounts: Amounts, size: Span) -> Term:
    """A forked worker keeps the old contents of every page that its rank rewrites."""
    has_workers = loader_workers(amounts.training, amounts.adjustments) > 0
    return Term("pages that loader workers keep from before the fork", size * has_workers)
