"""What a job holds whatever its engine: its processes, its data, and the weights that it loads."""

from safelaunch.job.policy import Training
from safelaunch.plan.policy.amounts import FLOAT32_BYTES, Amounts
from safelaunch.plan.policy.batches import Step, in_an_evaluation, tokens_per_row
from safelaunch.plan.policy.terms import ALWAYS, NOTHING, POSSIBLY, PROBABLY, Phases, Span, Term
from safelaunch.protocol import Phase
from safelaunch.remedies.loaders import LOADER_WORKERS, PREFETCH
from safelaunch.remedies.row import Adjustments
from safelaunch.remedies.table import CONCURRENT_LOADS, SHARE_WEIGHTS
from safelaunch.sizes import GIB, MIB

# The likely figures are measured, with torch 2.13 for CPU. The low ones are for torch alone.
LAUNCHER_BYTES = Span(0, 170 * MIB, 400 * MIB)
IMPORTS_BYTES = Span(100 * MIB, 375 * MIB, 500 * MIB)
DEEPSPEED_IMPORTS_BYTES = Span(0, 65 * MIB, 100 * MIB)
TRL_IMPORTS_BYTES = Span(0, 65 * MIB, 150 * MIB)  # with datasets and a tokenizer
COMPILER_BYTES = Span(0, 0, 3 * GIB)  # only until DeepSpeed's operators are in torch's cache
# For each rank, a process that imports torch and up to 32 forks of it. Measured while they idle.
COMPILE_WORKERS_BYTES = Span(0, 335 * MIB, 2 * GIB)
FORKED_PROCESS_BYTES = Span(4 * MIB, 40 * MIB, 400 * MIB)  # the pages that it comes to write to
# Not measured. Public reports show 1.5 to 3.7 GB of RSS for a rank that holds no weights.
DEVICE_RUNTIME_BYTES = Span(0, 1 * GIB, 3 * GIB)

_BYTES_PER_TOKEN = 3 * 8  # ids, mask and labels
_IMAGE_BYTES = 3 * 224 * 224 * FLOAT32_BYTES
# Arrow maps a file; `json.load` makes objects of several times its size.
_OBJECT_BYTES_PER_FILE_BYTE = Span(0, 1, 6)

_GB = 10**9


def loader_workers(training: Training, adjustments: Adjustments) -> int:
    return min(training.loader_workers, adjustments.get(LOADER_WORKERS, training.loader_workers))


def queued_batches_size(training: Training, adjustments: Adjustments) -> Span:
    """For one rank. They lie in /dev/shm. We cannot see whether they hold text or images."""
    prefetch = min(training.prefetch, adjustments.get(PREFETCH, training.prefetch))
    batch = tokens_per_row(training) * training.batch_size * _BYTES_PER_TOKEN
    batch = batch.at_least(Span(0, 0, training.batch_size * _IMAGE_BYTES))
    return batch * prefetch * loader_workers(training, adjustments)


def common_phases(amounts: Amounts) -> Phases:
    training, ranks = amounts.training, amounts.ranks
    is_deepspeed = amounts.engine.name == "deepspeed"
    imports = IMPORTS_BYTES + DEEPSPEED_IMPORTS_BYTES * is_deepspeed
    imports += TRL_IMPORTS_BYTES * training.uses_trl
    compiler = Term("compiling DeepSpeed's operators", COMPILER_BYTES * is_deepspeed)
    data = _OBJECT_BYTES_PER_FILE_BYTE * training.data_file_bytes * ranks
    started = [
        Term("the launcher", LAUNCHER_BYTES * amounts.job.has_launcher),
        Term("Python and its libraries", imports * ranks),
        Term("the GPU runtime", DEVICE_RUNTIME_BYTES * ranks * (not training.on_cpu)),
        Term("the data set", data),
    ]
    workers = loader_workers(training, amounts.adjustments) * ranks
    # Reading a Python object writes its reference count. A rank's workers share out the rows.
    copied = data * Span(0, 1, workers / ranks) * bool(workers)
    # On the CPU there is no such pool, and a C++ compiler runs for a moment.
    compiling = COMPILE_WORKERS_BYTES * (POSSIBLY if training.on_cpu else ALWAYS)
    feeding = [
        *started,
        Term("torch.compile's workers", compiling * ranks * training.compiles),
        Term("loader workers", FORKED_PROCESS_BYTES * workers),
        Term("the data set, copied as loader workers read it", copied),
        Term("prefetched batches", queued_batches_size(training, amounts.adjustments) * ranks),
    ]
    # Usually one rank prepares the data while the others wait, but all may.
    preparing = FORKED_PROCESS_BYTES * training.data_processes * Span(0, 1, ranks)
    step = Step(amounts)
    resting = [*feeding, step.afterwards()]
    evaluating = [*resting, Term("the evaluation's loader workers", FORKED_PROCESS_BYTES * workers)]
    if training.evaluation:
        evaluating += in_an_evaluation(amounts, training.evaluation)
    return {
        Phase.DATA: [*started, compiler, Term("processes that prepare the data", preparing)],
        Phase.LOAD: started,
        Phase.SETUP: started,
        Phase.RESUME: started,
        Phase.TRAIN: [*feeding, *step.at_its_peak()],
        Phase.EVALUATE: evaluating,
        Phase.SAVE: resting,
        Phase.FINAL: started,
    }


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
    """All that a low-memory save holds of the weights at one time."""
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
