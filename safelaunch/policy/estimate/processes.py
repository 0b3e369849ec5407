"""What the job holds whatever its engine: its processes, its data and, on CPU, activations."""

from safelaunch.policy.estimate import shapes
from safelaunch.policy.estimate.amounts import FLOAT32_BYTES, Amounts
from safelaunch.policy.estimate.terms import Phases, Span, Term
from safelaunch.policy.job import Training
from safelaunch.policy.remedies.loaders import LOADER_WORKERS, PREFETCH
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.protocol import Phase
from safelaunch.sizes import GIB, MIB

# The likely figures are measured, with torch 2.13 for CPU. The low ones are for torch alone.
LAUNCHER_BYTES = Span(0, 170 * MIB, 400 * MIB)
IMPORTS_BYTES = Span(100 * MIB, 375 * MIB, 500 * MIB)
DEEPSPEED_IMPORTS_BYTES = Span(0, 65 * MIB, 100 * MIB)
COMPILER_BYTES = Span(0, 0, 3 * GIB)  # only until DeepSpeed's operators are in torch's cache
FORKED_PROCESS_BYTES = Span(4 * MIB, 40 * MIB, 400 * MIB)  # the pages that it comes to write to
# Not measured. Public reports show 1.5 to 3.7 GB of RSS for a rank that holds no weights.
DEVICE_RUNTIME_BYTES = Span(0, 1 * GIB, 3 * GIB)

_TOKENS_WHEN_UNSTATED = Span(0, 128, 1024)
_BYTES_PER_TOKEN = 3 * 8  # ids, mask and labels
_IMAGE_BYTES = 3 * 224 * 224 * FLOAT32_BYTES
# Arrow maps a file; `json.load` makes objects of several times its size.
_OBJECT_BYTES_PER_FILE_BYTE = Span(0, 1, 6)
_COPIES_OF_LOGITS = 3  # the logits, their softmax and its gradient


def loader_workers(training: Training, adjustments: Adjustments) -> int:
    return min(training.loader_workers, adjustments.get(LOADER_WORKERS, training.loader_workers))


def _tokens_per_batch(training: Training) -> Span:
    length = training.sequence_length
    return (Span(0, length, length) if length else _TOKENS_WHEN_UNSTATED) * training.batch_size


def queued_batches_size(training: Training, adjustments: Adjustments) -> Span:
    """For one rank. They lie in /dev/shm. We cannot see whether they hold text or images."""
    prefetch = min(training.prefetch, adjustments.get(PREFETCH, training.prefetch))
    batch = _tokens_per_batch(training) * _BYTES_PER_TOKEN
    batch = batch.at_least(Span(0, 0, training.batch_size * _IMAGE_BYTES))
    return batch * prefetch * loader_workers(training, adjustments)


def _activations_size(amounts: Amounts) -> Span:
    """Autograd keeps about the input and the output of each matrix."""
    values = sum(sum(group.shape) * group.count for group in shapes.linear_layers(amounts.tensors))
    embeddings = filter(shapes.is_embedding, amounts.tensors)
    vocabulary = max((group.shape[0] for group in embeddings if group.shape), default=0)
    per_token = amounts.width * values + vocabulary * _COPIES_OF_LOGITS * FLOAT32_BYTES
    return _tokens_per_batch(amounts.training) * per_token


def phases(amounts: Amounts) -> Phases:
    training, ranks = amounts.training, amounts.ranks
    is_deepspeed = amounts.engine.name == "deepspeed"
    imports = IMPORTS_BYTES + DEEPSPEED_IMPORTS_BYTES * is_deepspeed
    compiler = Term("compiling DeepSpeed's operators", COMPILER_BYTES * is_deepspeed)
    started = [
        Term("the launcher", LAUNCHER_BYTES * amounts.job.has_launcher),
        Term("Python and its libraries", imports * ranks),
        Term("the GPU runtime", DEVICE_RUNTIME_BYTES * ranks * (not training.on_cpu)),
        Term("the data set", _OBJECT_BYTES_PER_FILE_BYTE * training.data_file_bytes * ranks),
    ]
    workers = loader_workers(training, amounts.adjustments) * ranks
    feeding = [
        *started,
        Term("loader workers", FORKED_PROCESS_BYTES * workers),
        Term("prefetched batches", queued_batches_size(training, amounts.adjustments) * ranks),
    ]
    # Usually one rank prepares the data while the others wait, but all may.
    preparing = FORKED_PROCESS_BYTES * training.data_processes * Span(0, 1, ranks)
    activations = _activations_size(amounts) * ranks * training.on_cpu
    return {
        Phase.DATA: [*started, compiler, Term("processes that prepare the data", preparing)],
        Phase.LOAD: started,
        Phase.SETUP: started,
        Phase.RESUME: started,
        Phase.TRAIN: [*feeding, Term("activations", activations)],
        Phase.SAVE: feeding,
        Phase.FINAL: started,
    }
