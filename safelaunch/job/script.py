"""What a training script says about its model and settings, read from its syntax tree."""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from msgspec import Struct

from safelaunch.documents import read_bytes
from safelaunch.errors import UsageError
from safelaunch.job.literals import Literals, called_name
from safelaunch.job.options import UNKNOWN, Options, normal_key
from safelaunch.job.script_file import ScriptFile
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.sizes import KIB

MAX_SCRIPT_BYTES = 256 * KIB
_NOT_A_MODEL = re.compile(r"Tokenizer|Config|Processor|Extractor|Scheduler|^Peft(Mixed)?Model")
_TRAINING_ARGUMENTS = re.compile(r"TrainingArguments$|^(SFT|DPO|GRPO|KTO|ORPO|PPO|Reward)Config$")
# Once one of these has run, `from_pretrained` knows that the model is to be sharded.
_PREPARES_SHARDING = re.compile(
    rf"{_TRAINING_ARGUMENTS.pattern}|^(parse_args_(into|and)_\w+|HfDeepSpeedConfig|Init)$"
)
_FREEZING = re.compile(rb"(?i)freeze|frozen(?!=|set)|requires_grad")
_RESIZING = re.compile(rb"(num_hidden_layers|n_layers?|hidden_size)\s*=\s*\d")
_LORA = re.compile(rb"(?i)(?<![a-z])(lora|peft|adapter)")
_TRAINING = re.compile(rb"Trainer|backward|[oO]ptim|\.fit\(|\.train\(|deepspeed")
_SETS_UP_ENGINE = re.compile(r"(?i)^(?!_?(is|has|uses?)_).*(deepspeed|fsdp|fully_?shard)")
_STARTS_RANKS = ("spawn", "start_processes", "notebook_launcher", "elastic_launch")
_LOAD_KEYWORDS = ("device_map", "quantization_config", "load_in_4bit", "load_in_8bit")
_PLACE_KEYWORDS = ("revision", "subfolder", "cache_dir", "local_files_only")
_PLUGIN_KEYWORDS = {"hf_ds_config": "deepspeed_config_file", "cpu_offload": "fsdp_offload_params"}


class FirstCall(Enum):
    LOAD = auto()  # `from_pretrained`
    ARGUMENTS = auto()  # one that tells it to shard
    ACCELERATOR = auto()


@dataclass
class Script:
    """Both mappings go by the names of the flags that would say the same."""

    defaults: dict[str, object] = field(default_factory=dict)  # of its own flags
    settings: dict[str, object] = field(default_factory=dict)  # written in its calls
    was_read: bool = False
    loads: int = 0  # calls of `from_pretrained` for the model, before training
    model_in_doubt: bool = False  # it names several, or loads on a condition that we cannot decide
    may_freeze: bool = True
    mentions_lora: bool = True
    first_call: FirstCall | None = None  # where the order is plain
    uses_trainer: bool = False
    makes_optimizer: bool = True
    merges: bool = False
    makes_reference: bool = False
    tests_do_train: bool = False
    engine_calls: tuple[str, ...] = ()  # by their names or arguments, they may set up an engine
    starts_ranks: bool = False


class _Call(Struct, frozen=True):
    node: ast.Call
    function: ast.AST
    certain: bool  # under no condition that we cannot decide


def _calls(node: ast.AST, function: ast.AST, certain: bool, literals: Literals) -> Iterator[_Call]:
    """In the order of the text, less the branches that are sure not to run."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If | ast.IfExp):
        if (truth := literals.truth(node.test)) is None:
            certain = False
        else:
            branch = node.body if truth else node.orelse
            children = list(branch) if isinstance(branch, list) else [branch]
    certain &= not isinstance(node, ast.ExceptHandler | ast.match_case)
    for child in children:
        inside = node if isinstance(node, ast.FunctionDef) else function
        yield from _calls(child, inside, certain, literals)
    if isinstance(node, ast.Call):
        yield _Call(node, function, certain)


def _defaults(nodes: list[ast.AST], literals: Literals) -> Iterator[tuple[str, object]]:
    for node in nodes:
        if isinstance(node, ast.Call) and called_name(node) == "add_argument":
            keywords = literals.keywords(node)
            unset = {"store_true": False, None: None}.get(
                str(keywords.get("action") or "") or None, UNKNOWN
            )
            for flag in map(literals.value, node.args):
                if isinstance(flag, str) and flag.startswith("--"):
                    yield normal_key(flag[2:]), keywords.get("default", unset)
        for item in node.body if isinstance(node, ast.ClassDef) else ():
            match item:
                case ast.AnnAssign(ast.Name(name), _, ast.Call(ast.Name("field")) as call):
                    yield name, literals.keywords(call).get("default", UNKNOWN)
                case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    yield name, literals.value(value)


def _loaded_model(call: ast.Call, literals: Literals) -> dict[str, object] | None:
    if called_name(call) != "from_pretrained" or not isinstance(call.func, ast.Attribute):
        return None
    if _NOT_A_MODEL.search(getattr(call.func.value, "attr", getattr(call.func.value, "id", ""))):
        return None
    keywords = literals.keywords(call)
    name = keywords.get("pretrained_model_name_or_path", keywords.get("model_name", UNKNOWN))
    hidden = UNKNOWN if "**" in keywords else None
    settings = {key: keywords.get(key, hidden) for key in _LOAD_KEYWORDS + _PLACE_KEYWORDS}
    settings["model_name_or_path"] = literals.value(call.args[0]) if call.args else name
    settings["model_class"] = getattr(call.func.value, "attr", getattr(call.func.value, "id", None))
    settings["dtype"] = keywords.get("dtype", keywords.get("torch_dtype", hidden)) or "default"
    return settings


def _trainer_settings(call: ast.Call, keywords: dict[str, object]) -> dict[str, object]:
    functions = ("compute_metrics", "preprocess_logits_for_metrics")
    settings: dict[str, object] = {key: keywords.get(key) is not None for key in functions}
    settings["trainer_class"] = called_name(call)
    if isinstance(keywords.get("model"), str):
        settings["model_name_or_path"] = keywords["model"]
    return settings


def _engine_calls(calls: list[_Call], literals: Literals) -> Iterator[str]:
    for call in calls:
        name = called_name(call.node)
        if _SETS_UP_ENGINE.search(name):
            yield f"{name}()"
        for keyword in call.node.keywords:
            value = literals.value(keyword.value) if keyword.arg == "strategy" else None
            if isinstance(value, str) and _SETS_UP_ENGINE.search(value):
                yield f"strategy={value}"


def _starts_ranks(call: ast.Call, literals: Literals) -> bool:
    if called_name(call) in ("Trainer", "Fabric"):  # Lightning's
        return literals.keywords(call).get("devices", 1) not in (1, "1")
    return called_name(call) in _STARTS_RANKS


def _settings(call: ast.Call, literals: Literals) -> dict[str, object]:
    name = called_name(call)
    keywords = literals.keywords(call)
    if _TRAINING_ARGUMENTS.search(name):
        return {"output_dir": literals.value(call.args[0]), **keywords} if call.args else keywords
    if name == "compile" and ast.unparse(call.func) == "torch.compile":
        return {"torch_compile": True}
    if name == "LoraConfig":
        return {"use_peft": True} | {f"lora_{key}": value for key, value in keywords.items()}
    if name.endswith("Trainer"):
        return _trainer_settings(call, keywords)
    if name in ("evaluate", "predict") and "trainer" in ast.unparse(call.func).lower():
        return {"calls_evaluate": True}
    if name == "train" and (call.args or "resume_from_checkpoint" in keywords):
        return {"resume_from_checkpoint": literals.value(call.args[0])} if call.args else keywords
    if name == "Accelerator":
        return {"use_cpu": keywords.get("cpu"), "mixed_precision": keywords.get("mixed_precision")}
    if name == "DeepSpeedPlugin":
        renamed = {_PLUGIN_KEYWORDS.get(key, key): value for key, value in keywords.items()}
        return {"engine": "deepspeed", **renamed}
    if name == "FullyShardedDataParallelPlugin":
        renamed = {
            _PLUGIN_KEYWORDS.get(key, f"fsdp_{key}"): value for key, value in keywords.items()
        }
        return {"engine": "fsdp", "fsdp_version": keywords.get("fsdp_version"), **renamed}
    if name == "initialize":
        return {"deepspeed": keywords.get("config", keywords.get("config_params"))}
    if name == "DataLoader" and keywords.get("num_workers"):
        return {f"dataloader_{key}": value for key, value in keywords.items()}
    return {"preprocessing_num_workers": keywords.get("num_proc")} if name == "map" else {}


def _first_call(calls: list[_Call], load: _Call) -> FirstCall | None:
    """Text order is run order only within one function."""
    for call in calls:
        name = called_name(call.node)
        if call.function is load.function and (
            _PREPARES_SHARDING.search(name) or name == "Accelerator"
        ):
            if calls.index(load) < calls.index(call):
                return FirstCall.LOAD
            return FirstCall.ACCELERATOR if name == "Accelerator" else FirstCall.ARGUMENTS
    return None


def _local_imports_may_freeze(nodes: list[ast.AST], folder: Path) -> bool:
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
    for module in set(modules):
        if os.path.isdir(folder / module.partition(".")[0]):
            return True  # a whole package of the user's, which we do not read
        with suppress(UsageError):
            source = read_bytes(folder / f"{module}.py", MAX_SCRIPT_BYTES)
            if _FREEZING.search(source) or _LORA.search(source):
                return True
    return False


def _reassigns_the_model(nodes: list[ast.AST]) -> bool:
    """As in `if args.debug: args.model = "gpt2"`."""
    stores = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return any("model" in n.attr and re.search("arg|opt|cfg", ast.unparse(n.value)) for n in stores)


def _describe(tree: ast.AST, nodes: list[ast.AST], literals: Literals) -> Script:
    literals.defaults = dict(_defaults(nodes, literals))
    script = Script(literals.defaults, was_read=True)
    calls = list(_calls(tree, tree, True, literals))
    names = [called_name(call.node) for call in calls]
    script.uses_trainer = any(name.endswith("Trainer") for name in names)
    script.engine_calls = tuple(dict.fromkeys(_engine_calls(calls, literals)))
    script.starts_ranks = any(_starts_ranks(call.node, literals) for call in calls)
    script.merges = "merge_and_unload" in names
    script.makes_reference = not {"DPOTrainer", "KTOTrainer"}.isdisjoint(names)
    loads = [(call, model) for call in calls if (model := _loaded_model(call.node, literals))]
    for call in calls:
        for key, value in _settings(call.node, literals).items():
            if value is not None:
                agrees = script.settings.get(key, value) == value
                script.settings[key] = value if call.certain and agrees else UNKNOWN
    if trains := [call for call, name in zip(calls, names, strict=True) if name == "train"]:
        last = trains[-1]  # a load after it, as for a merge, is not the one that is trained
        later = calls[calls.index(last) :]
        loads = [
            x for x in loads if x[0].function is not last.function or x[0] not in later
        ] or loads
    if loads:
        first, model = loads[0]
        same = [x for x in loads if x[1]["model_name_or_path"] == model["model_name_or_path"]]
        for key, value in model.items():
            agrees = all(other[key] == value for call, other in same if not call.certain)
            if value is not None:
                script.settings[key] = value if agrees else UNKNOWN
        script.loads = max(
            sum(call.certain and call.function is first.function for call, _ in same), 1
        )
        script.model_in_doubt = len(same) < len(loads) or _reassigns_the_model(nodes)
        script.first_call = _first_call(calls, first)
    return script


def read_script(file: ScriptFile, options: Options, environ: Mapping[str, str]) -> Script:
    """`options` are the script's arguments. A script that we cannot read tells us nothing."""
    path, source, tree = file.path, file.source, file.tree
    if not (file.is_own and path and tree) or len(source) > MAX_SCRIPT_BYTES:
        return Script()
    try:
        nodes = list(ast.walk(tree))
        script = _describe(tree, nodes, Literals(nodes, options, environ))
    except (UsageError, SyntaxError, ValueError, RecursionError, MemoryError):
        log_swallowed()
        return Script()
    script.makes_optimizer = b"optim" in source.lower()
    script.tests_do_train = bool(re.search(rb"if .*\.do_train", source))
    script.model_in_doubt |= bool(_RESIZING.search(source))
    script.mentions_lora = bool(_LORA.search(source))
    only_infers = bool(script.loads) and not _TRAINING.search(source)
    script.may_freeze = bool(_FREEZING.search(source)) or only_infers
    script.may_freeze |= _local_imports_may_freeze(nodes, path.parent)
    return script
