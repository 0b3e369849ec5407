"""Every name that the agent patches in a library, by the feature that needs it.

hooks.py checks and applies them. Of several wrappers on one name, the last here runs first.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from safelaunch.agent.features import Feature

PATCHES: list["Patch"] = []


class Patch:
    """One name. With neither `wrapper` nor `run` it is only checked, and applied by its feature."""

    def __init__(
        self,
        feature: Feature,
        home: str,  # our module that has `wrapper` or `run`, imported when `module` is
        module: str,
        target: str,
        # "a _ c= ...": `a` comes first, then one of any name; `c` is anywhere; more may follow.
        parameters: str = "...",
        *,
        wrapper: str = "",  # gets each call, as `wrapper(original, ...)`
        run: str = "",  # gets the target, once
        otherwise: str = "",  # the target in the versions that lack the first
        since: tuple[int, ...] = (),  # an older version of the library may lack the target
        alias: str = "",  # must stay the same object, since pickle looks it up there
        siblings: tuple[str, ...] = (),  # the owner's methods with these prefixes are patched
        in_children: bool = False,  # also in processes with no link, such as loader workers
    ) -> None:
        self.feature, self.home, self.module, self.target = feature, home, module, target
        self.parameters, self.wrapper, self.run = parameters, wrapper, run
        self.otherwise, self.since, self.alias = otherwise, since, alias
        self.siblings, self.in_children = siblings, in_children
        self.library = module.partition(".")[0]
        PATCHES.append(self)


def _patches_of(feature: Feature, home: str) -> "nullcontext[Callable[..., Patch]]":
    return nullcontext(partial(Patch, feature, home))


_ACCELERATOR = "accelerate.accelerator"
_C10D = "torch.distributed.distributed_c10d"
_DIFFUSERS = "diffusers.models.modeling_utils"
_ENGINE = "deepspeed.runtime.engine"
_FSDP1 = "torch.distributed.fsdp"
_FSDP2 = "torch.distributed.checkpoint.state_dict"
_FSDP_UTILS = "accelerate.utils.fsdp_utils"
_LOADER = "torch.utils.data.dataloader"
_MODEL = "transformers.modeling_utils"
_MODEL_LOADING = "transformers.core_model_loading"
_MODULE = "torch.nn.modules.module"
_TRAINER = "transformers.trainer"
_ZERO_1_2 = "deepspeed.runtime.zero.stage_1_and_2"
# Every collective that is started from Python ends in one of these methods of ProcessGroup,
# under whatever name the script imported it.
_COLLECTIVES = (
    "allgather", "all_gather", "allreduce", "all_reduce", "alltoall", "all_to_all", "barrier",
    "broadcast", "gather", "monitored_barrier", "recv", "reduce", "scatter", "send",
)  # fmt: skip

# fmt: off
with _patches_of(Feature.EXIT_REPORTS, "process.life") as patch:
    patch("sys", "excepthook", wrapper="report_exception")
    patch("os", "_exit", wrapper="report_quick_exit")
    # Every launcher starts its ranks through subprocess, and none passes their status on.
    patch("subprocess", "Popen.__init__", wrapper="note_rank")
    patch("subprocess", "Popen._handle_exitstatus", wrapper="report_child")
with _patches_of(Feature.LAUNCHER_START, "process.startup") as patch:
    PARSE_FLAGS = patch("argparse", "ArgumentParser.parse_known_args")
with _patches_of(Feature.SEEDS, "process.startup") as patch:
    patch("random", "seed", run="seed")
    patch("torch", "manual_seed", run="seed_torch")
    QUEUE_FOR_CUDA = patch("torch.cuda.random", "_lazy_call", "_ ...")
    patch("numpy.random", "seed", run="seed_numpy")
    NUMPY_ENTROPY = patch("numpy.random", "bit_generator.randbits")
with _patches_of(Feature.SIGNALS, "process.signals") as patch:
    patch("signal", "signal", wrapper="program_sets_handler")
    patch("signal", "getsignal", wrapper="program_gets_handler")
    patch("subprocess", "Popen.__init__", wrapper="starts_a_program")
with _patches_of(Feature.WORKER_SIGNALS, "process.signals") as patch:
    patch("torch.utils.data._utils.worker", "_worker_loop", wrapper="worker_loop", in_children=True)
    WORKER_STARTS_PROGRAM = patch("subprocess", "Popen.__init__", in_children=True)
    CHILD_BOOTSTRAP = patch("multiprocessing.process", "BaseProcess._bootstrap", in_children=True)
with _patches_of(Feature.BUILD_LOCKS, "process.life") as patch:
    patch("torch.utils.file_baton", "FileBaton.release", "self", wrapper="release_build_lock")
    patch("torch.utils.file_baton", "FileBaton.try_acquire", "self", wrapper="try_build_lock")

with _patches_of(Feature.TURNS, "loading.loaders") as patch:
    patch("torch", "load", "f map_location ...", wrapper="torch_load", alias="serialization.load")
    WAYS_TO_WAIT = (
        patch("torch.distributed", "_broadcast_coalesced"),
        patch("torch.distributed", "_verify_params_across_processes"),
        patch("torch.distributed", "ProcessGroup.barrier", siblings=_COLLECTIVES),
        patch(_C10D, "rendezvous"),
        patch(_C10D, "_new_process_group_helper"),
    )
with _patches_of(Feature.MODEL_LOADING, "loading.loaders") as patch:
    patch(_MODEL, "PreTrainedModel.from_pretrained", "cls pretrained_model_name_or_path ...",
          wrapper="transformers_from_pretrained")
    patch(_MODEL, "PreTrainedModel._load_pretrained_model", wrapper="load_weights")
with _patches_of(Feature.DIFFUSERS_LOADING, "loading.loaders") as patch:
    patch(_DIFFUSERS, "ModelMixin.from_pretrained", "cls pretrained_model_name_or_path ...",
          wrapper="diffusers_from_pretrained")
    patch(_DIFFUSERS, "ModelMixin._load_pretrained_model", wrapper="load_weights")
with _patches_of(Feature.SHARING, "loading.sharing") as patch:
    MAP_CHECKPOINT = patch("torch.storage", "UntypedStorage.from_file")
    CAST_ON_POOL = patch(_MODEL_LOADING, "_materialize_copy", since=(5, 0))
    FUSE_WEIGHTS = patch(_MODEL_LOADING, "WeightConverter.convert", since=(5, 0))
    FILL_PLACEHOLDERS = patch(_MODEL, "PreTrainedModel._move_missing_keys_from_meta_to_device",
                              since=(5, 1))
    PLACEHOLDER_ZEROS = patch("torch", "zeros_like")
    CONVERT_MODULE = patch(_MODULE, "Module._apply", "self fn ...")
    LATER_COPIES = (
        patch(_MODULE, "Module.load_state_dict"),
        patch("torch.nn.parameter", "Parameter.__deepcopy__"),  # TRL's reference models
        patch(_ACCELERATOR, "fsdp2_prepare_model", since=(1, 6)),  # casts before it shards
        patch(_ENGINE, "DeepSpeedEngine._configure_distributed_model"),  # casts on the host
    )
with _patches_of(Feature.BROADCASTS, "loading.broadcasts") as patch:
    patch("torch.distributed.utils", "_sync_params_and_buffers", "process_group module_states ...",
          wrapper="sync_ddp")
    patch(_ENGINE, "DeepSpeedEngine._broadcast_model", "self", wrapper="broadcast_model")
    DEEPSPEED_BROADCAST = patch(_ENGINE, "dist.broadcast", "tensor ...")
with _patches_of(Feature.RANDOM_STATES, "loading.resumes") as patch:
    patch(_TRAINER, "Trainer._load_rng_state", wrapper="load_random_state")
    patch(_ACCELERATOR, "Accelerator.load_state", wrapper="load_random_state")
with _patches_of(Feature.ADAPTER_DEVICE, "loading.resumes") as patch:
    patch("peft.peft_model", "infer_device", wrapper="adapter_device", since=(0, 5))

with _patches_of(Feature.SAVE_COSTS, "sharding.costs") as patch:
    patch(_ACCELERATOR, "Accelerator.prepare", wrapper="prepare")
    patch(_ENGINE, "DeepSpeedEngine.__init__", wrapper="set_up")
with _patches_of(Feature.LOW_MEMORY_RESUMES, "sharding.resumes") as patch:
    patch(_ACCELERATOR, "Accelerator.load_state", wrapper="load_state")
    patch(_FSDP_UTILS, "load_fsdp_model", wrapper="read_checkpoint")
    patch(_FSDP_UTILS, "load_fsdp_optimizer", wrapper="read_checkpoint")
    patch(_ENGINE, "DeepSpeedEngine.load_checkpoint", wrapper="read_checkpoint")
    patch("transformers.integrations.deepspeed", "deepspeed_load_checkpoint",
          wrapper="read_checkpoint")
    patch(_FSDP2, "_init_optim_state", "_", wrapper="make_optimizer_state", since=(2, 4))
    RESUME_LOAD = patch("torch", "load", "f ...")
    RESUME_MAPPING = patch("torch.storage", "UntypedStorage.from_file")
    RESUME_ZEROS = patch("torch", "zeros_like")
with _patches_of(Feature.NVME_RESUMES, "sharding.resumes") as patch:
    patch(_ENGINE, "DeepSpeedEngine._load_checkpoint",
          "self load_dir tag load_module_only= load_optimizer_states= ...",
          wrapper="load_model_states")
    patch(_ENGINE, "DeepSpeedEngine.zero_nvme_offload_optimizer", "self", since=(0, 17))
    patch(_ENGINE, "DeepSpeedEngine._get_zero_ckpt_name", "self _ _ ...")
with _patches_of(Feature.FSDP1_SAVES, "sharding.saves") as patch:
    patch(_ACCELERATOR, "Accelerator.get_state_dict", "self model ...", wrapper="fsdp1_state_dict")
    patch(_FSDP_UTILS, "save_fsdp_model", "fsdp_plugin accelerator model ...",
          wrapper="save_fsdp1_model")
    patch(_FSDP_UTILS, "save_fsdp_optimizer", "fsdp_plugin accelerator optimizer model ...",
          wrapper="save_fsdp1_optimizer")
    UNIT_WEIGHTS = patch(f"{_FSDP1}._state_dict_utils", "_common_unshard_post_state_dict_hook")
    FLAT_MOMENTS = patch(f"{_FSDP1}._optim_utils", "_unflatten_optim_state")
    ORIGINAL_MOMENTS = patch(f"{_FSDP1}._optim_utils", "_unflatten_orig_param_states",
                             "_ output_states state_name ...", since=(2, 2))
with _patches_of(Feature.FSDP2_SAVES, "sharding.saves") as patch:
    patch(_FSDP2, "_gather_state_dict", "_ cpu_offload= ...", wrapper="fsdp2_gather", since=(2, 4))
    VISIT_STATE = patch("torch.distributed._state_dict_utils", "_iterate_state_dict", since=(2, 4))
with _patches_of(Feature.ZERO_SAVES, "sharding.saves") as patch:
    patch(_ENGINE, "DeepSpeedEngine._zero3_consolidated_16bit_state_dict", wrapper="zero3_gather")
    patch(_ENGINE, "DeepSpeedEngine._get_zero_frozen_param_attributes", "self _",
          wrapper="frozen_attributes", since=(0, 10))
    patch(_ACCELERATOR, "Accelerator.get_state_dict", wrapper="zero_state_dict")
    patch(_TRAINER, "Trainer.save_model", wrapper="save_model")
    GATHERED_WEIGHTS = patch(_ENGINE, "OrderedDict")
    CLONE_WEIGHTS = patch("deepspeed.checkpoint.utils", "clone_tensors_for_torch_save",
                          "_ device ...", since=(0, 10))
with _patches_of(Feature.ZERO_SETTINGS, "sharding.zero_setup") as patch:
    patch("deepspeed.runtime.config", "get_zero_config", "_ ...", wrapper="parse_config")
    patch(_ACCELERATOR, "Accelerator._prepare_deepspeed", wrapper="prepare_deepspeed")
with _patches_of(Feature.ZERO_INIT, "sharding.zero_setup") as patch:
    patch(_MODEL, "PreTrainedModel.from_pretrained", wrapper="from_pretrained")
    patch(_ENGINE, "DeepSpeedEngine._configure_distributed_model", "self model ...",
          wrapper="notice_whole_model")
with _patches_of(Feature.FLATTENING_TURNS, "sharding.zero_setup") as patch:
    patch(_ZERO_1_2, "DeepSpeedZeroOptimizer.__init__", wrapper="flatten_in_turns")
    ADOPT_FLAT = patch(_ZERO_1_2, "DeepSpeedZeroOptimizer._update_model_bit16_weights")
    FLATTEN = patch(_ZERO_1_2, "DeepSpeedZeroOptimizer.flatten_dense_tensors_aligned", "self _ ...")
    LOG_MEMORY = patch(_ZERO_1_2, "see_memory_usage", "message ...")

with _patches_of(Feature.LATE_PLAN, "facts") as patch:
    patch(_TRAINER, "Trainer.train", "self resume_from_checkpoint ...", wrapper="train")
    patch(_ACCELERATOR, "Accelerator.prepare", wrapper="prepare")
with _patches_of(Feature.LOADER_REMEDIES, "data.loaders") as patch:
    patch(_LOADER, "DataLoader.__init__",
          "self dataset num_workers= prefetch_factor= pin_memory= persistent_workers= ...",
          wrapper="make_loader")
    patch(_LOADER, "DataLoader.__iter__", "self", wrapper="start_loader")
with _patches_of(Feature.FINGERPRINTS, "data.loaders") as patch:
    patch(_LOADER, "DataLoader._get_iterator", "self", wrapper="make_iterator")
    FETCH = patch("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", "self _",
                  in_children=True)
with _patches_of(Feature.LEAKS, "leaks") as patch:
    for _fetcher in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
        patch("torch.utils.data._utils.fetch", f"{_fetcher}.fetch", "self _", wrapper="fetch",
              in_children=True)
with _patches_of(Feature.HUB_UPLOADS, "files") as patch:
    patch("huggingface_hub.utils._paths", "DEFAULT_IGNORE_PATTERNS", run="keep_ours_off_the_hub",
          otherwise="IGNORE_GIT_FOLDER_PATTERNS")  # before 0.22
with _patches_of(Feature.OUTPUTS, "files") as patch:
    patch("transformers.training_args", "TrainingArguments.__post_init__", "self",
          wrapper="arguments_made")
    patch(_MODEL, "PreTrainedModel.save_pretrained", "self save_directory ...",
          wrapper="save_pretrained")
    patch("peft.peft_model", "PeftModel.save_pretrained", "self save_directory ...",
          wrapper="save_pretrained")
with _patches_of(Feature.NATIVE_FILES, "files") as patch:
    patch("torch", "save", "obj f ...", wrapper="torch_save", alias="serialization.save")
    patch("safetensors.torch", "save_file", "tensors filename ...", wrapper="safetensors_save")
    patch("safetensors.torch", "safe_open", wrapper="safetensors_open")
    patch("tokenizers", "Tokenizer.save", wrapper="tokenizer_save")

with _patches_of(Feature.TRAINER, "frameworks.trainer") as patch:
    patch(_TRAINER, "Trainer.train", "self resume_from_checkpoint ...", wrapper="train")
    patch(_TRAINER, "Trainer.evaluate", wrapper="evaluate")
    patch(_TRAINER, "Trainer.predict", wrapper="evaluate")
    patch(_TRAINER, "CallbackHandler.on_prediction_step", wrapper="beat")
    TRAINER_SAVE_RANDOM = patch(_TRAINER, "Trainer._save_rng_state", "self _ ...")
    TRAINER_EVENT = patch(_TRAINER, "CallbackHandler.call_event", "self event ...")
    TRAINER_BETWEEN_STEPS = patch(_TRAINER, "Trainer._maybe_log_save_evaluate")
    TRAINER_SAVE = patch(_TRAINER, "Trainer._save_checkpoint")
    TRAINER_ROTATE = patch(_TRAINER, "Trainer._rotate_checkpoints", otherwise="rotate_checkpoints")
    TRAINER_LOAD_RANDOM = patch(_TRAINER, "Trainer._load_rng_state", "self checkpoint ...")
    TRAINER_LOAD_OPTIMIZER = patch(_TRAINER, "Trainer._load_optimizer_and_scheduler")
    TRAINER_LOAD_BEST = patch(_TRAINER, "Trainer._load_best_model")
    TRAINER_LOG = patch(_TRAINER, "Trainer.log")
    TRAINER_TORCH_LOAD = patch("torch", "load", "map_location= ...")
    TRAINER_BATCHES = patch(_LOADER, "DataLoader.__iter__")
    TRAINER_SAMPLER = patch("torch.utils.data.sampler", "Sampler.__iter__", "self")
with _patches_of(Feature.CENSUS, "frameworks.trainer") as patch:
    TRAINER_SKIP = patch(_TRAINER, "skip_first_batches", "_ num_batches ...")
    LOADER_PASS = patch(_LOADER, "DataLoader.__iter__", "self")
    patch(_LOADER, "DataLoader._index_sampler")  # with the next two, what we set on an iterator
    patch(_LOADER, "_BaseDataLoaderIter._next_index", "self")
    patch("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.fetch", "self _")
    LOADER_EPOCH = patch("accelerate.data_loader", "DataLoaderShard.set_epoch", "self _")
with _patches_of(Feature.EVALUATION_FILES, "evaluation.loop") as patch:
    patch(_TRAINER, "Trainer.evaluation_loop", "self dataloader ...", wrapper="evaluation_loop")
    EVALUATION_CONTAINER = patch(_TRAINER, "EvalLoopContainer", "do_nested_concat padding_index",
                                 since=(4, 40))
with _patches_of(Feature.EVALUATION_ADVICE, "evaluation.loop") as patch:
    PREDICTION_STEP = patch(_TRAINER, "Trainer.prediction_step",
                            "self model inputs prediction_loss_only ...")
with _patches_of(Feature.REDONE_STEPS, "frameworks.trainer") as patch:
    TRAINER_STEP = patch(_TRAINER, "Trainer.training_step")
with _patches_of(Feature.DDP_BUCKETS, "frameworks.trainer") as patch:
    ASSIGN_BUCKETS = patch("torch.distributed", "_compute_bucket_assignment_by_size")
    patch("torch.nn.parallel.distributed", "DistributedDataParallel._get_ddp_logging_data", "self")
with _patches_of(Feature.LOOP_STEPS, "frameworks.loop.adapter") as patch:
    patch("torch.optim.optimizer", "register_optimizer_step_pre_hook", run="hook_before_step")
    patch("torch.optim.optimizer", "register_optimizer_step_post_hook", run="hook_after_step")
    patch(_FSDP2, "_init_optim_state", wrapper="loop.make_optimizer_state", since=(2, 4))
    patch(_ENGINE, "DeepSpeedEngine._take_model_step", "self ...", wrapper="loop.engine_step")
with _patches_of(Feature.LOOP_CHECKPOINTS, "frameworks.loop.wrappers") as patch:
    patch(_LOADER, "DataLoader.__iter__", "self", wrapper="begin_pass")
    patch(_LOADER, "_MultiProcessingDataLoaderIter._next_data", "self", wrapper="next_batch")
    patch("accelerate.data_loader", "skip_first_batches", "dataloader num_batches ...",
          wrapper="skip_batches")
    patch("torch", "load", "f ...", wrapper="loop.torch_load", alias="serialization.load")
    # Only in a process that resumes:
    MODULE_CODE = patch("importlib.machinery", "SourceFileLoader.get_code", "self _")
    SCRIPT_CODE = patch("runpy", "_get_code_from_file")
    OPENS = (patch("builtins", "open"), patch("io", "open"))
    RENAMES = (patch("os", "rename"), patch("os", "replace"))
    REMOVALS = (patch("os", "remove"), patch("os", "unlink"), patch("shutil", "rmtree"))
    MAKE_FOLDER = patch("os", "mkdir")
    LOOP_BUCKETS = patch("torch.distributed", "_compute_bucket_assignment_by_size")
with _patches_of(Feature.LOOP_LOGS, "frameworks.loop.adapter") as patch:
    patch(_ACCELERATOR, "Accelerator.log", "self values ...", wrapper="loop.log")
with _patches_of(Feature.LIGHTNING, "frameworks.loop.wrappers") as patch:
    for _top in ("lightning.pytorch", "pytorch_lightning"):
        patch(f"{_top}.trainer.trainer", "Trainer._run", "self model ckpt_path ...",
              wrapper="run_lightning")
        patch(f"{_top}.trainer.trainer", "Trainer._run_stage", "self", wrapper="run_stage")
        patch(f"{_top}.loops.training_epoch_loop", "_TrainingEpochLoop.advance", "self ...",
              wrapper="advance")
with _patches_of(Feature.LOOP_SAVES, "frameworks.loop.adapter") as patch:
    patch(_ACCELERATOR, "Accelerator.__init__", "project_dir= project_config= ...",
          wrapper="accelerator_made")
    patch(_ACCELERATOR, "Accelerator.prepare", wrapper="loop.prepare")
    patch(_ACCELERATOR, "Accelerator.save_state", "self output_dir ...", wrapper="loop.save_state")
    patch(_ACCELERATOR, "Accelerator.load_state", "self input_dir ...", wrapper="loop.load_state")

with _patches_of(Feature.WANDB, "trackers") as patch:
    patch("wandb", "init", "id= resume= ...", wrapper="wandb_init")
with _patches_of(Feature.MLFLOW, "trackers") as patch:
    patch("mlflow", "start_run", "run_id ...", wrapper="mlflow_start_run")
    patch("mlflow", "tracking.fluent.start_run", "run_id ...", wrapper="mlflow_start_run")
    patch("mlflow", "MlflowClient.log_batch", "run_id= params= ...", wrapper="mlflow_log_batch")
    patch("mlflow", "MlflowClient.log_param", "run_id= key= value= ...", wrapper="mlflow_log_param")
with _patches_of(Feature.TENSORBOARD, "trackers") as patch:
    for _module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        patch(_module, "SummaryWriter.__init__", "log_dir= purge_step= ...",
              wrapper="summary_writer")

with _patches_of(Feature.SHARD_SIZE, "tuning") as patch:
    patch(_MODEL, "PreTrainedModel.save_pretrained", "self max_shard_size= ...",
          wrapper="save_pretrained")
with _patches_of(Feature.GPU_REMEDIES, "tuning") as patch:
    patch(_TRAINER, "Trainer.__init__", "self model args ...", wrapper="make_trainer")
    patch(_TRAINER, "Trainer._inner_training_loop", "batch_size= ...", wrapper="training_loop")
    patch(_TRAINER, "Trainer._save_checkpoint", wrapper="save_checkpoint")
with _patches_of(Feature.COLLECTIVE_TIMEOUT, "tuning") as patch:
    patch(_C10D, "init_process_group", "backend= init_method= timeout= ...", wrapper="make_group")
    patch(_C10D, "new_group", "backend= timeout= ...", wrapper="make_group")
    patch(_C10D, "split_group", "timeout= ...", wrapper="make_group", since=(2, 6))
    patch(_C10D, "_get_default_timeout", wrapper="default_timeout", since=(2, 3))
with _patches_of(Feature.DATA_PROCESSES, "data.preparation") as patch:
    patch("datasets.arrow_dataset", "Dataset.map",
          "self batched= batch_size= keep_in_memory= cache_file_name= writer_batch_size= "
          "num_proc= ...", wrapper="map_rows")
    MAP_SHARDS = patch("datasets.arrow_dataset", "iflatmap_unordered", "_ _ kwargs_iterable",
                       since=(2, 11))
    MAP_PROGRESS = patch("datasets.arrow_dataset", "hf_tqdm.update", "self n", since=(2, 15))
# fmt: on
