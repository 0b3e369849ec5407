"""What the script's text says about saving and resuming. None of it is run."""

import ast
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from safelaunch.job.command import Command
from safelaunch.job.literals import called_name
from safelaunch.job.policy import ScriptHints
from safelaunch.job.script_file import ScriptFile
from safelaunch.protocol import CHECKPOINT_VARIABLE
from safelaunch.protocol.debug import suppress
from safelaunch.sizes import MIB

_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+")
_PATH_ARGUMENT = {"save_state": 0, "makedirs": 0, "save": 1, "save_file": 1}
_MOST_CONFIG_BYTES = 2 * MIB
# In order of preference.
_RESUME_NAMES = (
    "resume_from_checkpoint",
    "resume_from",
    "resume_checkpoint",
    "resume_from_ckpt",
    "resume_ckpt",
    "resume_path",
    "resume_dir",
    "resume",
)
# Other JSON files may be the script's data or its results.
_JSON_CONFIG = re.compile(r"(\bds|deepspeed|zero|fsdp|config|cfg|args).*\.json$")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".jsonnet", ".ini", ".cfg", ".conf", ".gin")
_REPEATERS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)


def _words_in(node: ast.AST) -> set[str]:
    """Names, attributes, and `$NAME` for each string that could be a variable's."""
    words = set()
    for each in ast.walk(node):
        match each:
            case ast.Name(word) | ast.Attribute(attr=word):
                words.add(word)
            case ast.Constant(str(text)) if _VARIABLE.fullmatch(text):
                words.add(f"${text}")
    return words


def _output_variables(tree: ast.AST) -> frozenset[str]:
    """Environment variables that reach a path that it saves to, by assignments and calls."""
    nodes = list(ast.walk(tree))
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    sources: dict[str, set[str]] = defaultdict(set)
    reached: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                for name in _words_in(target) if isinstance(target, ast.Tuple) else ():
                    sources[name] |= _words_in(node.value)
                name = getattr(target, "attr", None) or getattr(target, "id", "")
                sources[name] |= _words_in(node.value)
        elif isinstance(node, ast.Call):
            name = called_name(node)
            paths = node.args[_PATH_ARGUMENT[name] :][:1] if name in _PATH_ARGUMENT else []
            folders = ("output_dir", "project_dir", "dirpath", "default_root_dir")
            paths += [each.value for each in node.keywords if each.arg in folders]
            reached.update(*map(_words_in, paths))
            parameters = functions[name].args.args if name in functions else []
            for parameter, value in zip(parameters, node.args, strict=False):
                sources[parameter.arg] |= _words_in(value)
    pending = list(reached)
    while pending:
        news = sources.pop(pending.pop(), set()) - reached
        reached |= news
        pending += news
    return frozenset(word[1:] for word in reached if word.startswith("$"))


def _resume_flag(tree: ast.AST) -> tuple[str, bool] | None:
    """The flag, and whether it takes a path."""
    found: dict[str, tuple[str, bool]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and called_name(node) in ("add_argument", "option"):
            keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
            action = keywords.get("action", "")
            is_switch = (
                bool(re.search("store_true|store_const|Boolean", action)) or "is_flag" in keywords
            )
            if not re.fullmatch(r"str|.*Path(\(.*\))?", keywords.get("type", "str")):
                continue
            for argument in node.args:
                flag = argument.value if isinstance(argument, ast.Constant) else None
                if isinstance(flag, str) and flag.startswith("--"):
                    found[flag[2:].replace("-", "_")] = (flag, not is_switch)
        elif isinstance(node, ast.ClassDef) and node.decorator_list:  # HfArgumentParser, tyro
            for line in node.body:
                if isinstance(line, ast.AnnAssign) and "str" in ast.unparse(line.annotation):
                    name = ast.unparse(line.target)
                    found.setdefault(name, (f"--{name}", True))
    return next((found[name] for name in _RESUME_NAMES if name in found), None)


def _trains_repeatedly(tree: ast.AST) -> bool:
    """Whether `train()` is reached twice or in a loop, directly or through functions."""
    functions = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    counts: dict[str, int] = {}

    def calls_in(node: ast.AST) -> int:
        if isinstance(node, ast.FunctionDef):
            return 0
        if isinstance(node, ast.If):
            branches = (sum(map(calls_in, branch)) for branch in (node.body, node.orelse))
            return max(branches)
        count = sum(map(calls_in, ast.iter_child_nodes(node)))
        if isinstance(node, ast.Call):
            name = called_name(node)
            if isinstance(node.func, ast.Attribute) and name == "train":
                count += not re.search("model|net", ast.unparse(node.func.value).split("(")[0])
            elif name in functions:
                if name not in counts:
                    counts[name] = 0  # ends recursion
                    counts[name] = sum(map(calls_in, functions[name].body))
                count += counts[name]
        return count * 2 if isinstance(node, _REPEATERS) else count

    return calls_in(tree) > 1


def _config_digest(command: Command, script_text: str) -> str:
    text = "\n".join([*command.launcher_args, *command.script_args, script_text])
    words = dict.fromkeys(re.findall(r"[\w./~-]+", text))
    digest = hashlib.sha256()
    for word in words:
        if word.endswith((".yaml", ".yml", ".toml")) or _JSON_CONFIG.search(word):
            with suppress(OSError):
                path = Path(os.path.expanduser(word))
                if path.is_file() and path.stat().st_size <= _MOST_CONFIG_BYTES:
                    digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _named_config_files(command: Command) -> tuple[str, ...]:
    found, flag = [], ""
    for word in (*command.launcher_args, *command.script_args):
        name, equals, value = word.rpartition("=")
        is_flagged = re.search("conf|cfg", name if equals else flag * flag.startswith("-"))
        if (is_flagged or value.endswith(_CONFIG_SUFFIXES)) and value.lstrip("@"):
            found.append(value.lstrip("@"))  # argparse reads further arguments from @FILE
        flag = word
    return tuple(dict.fromkeys(found))


def config_digests(names: Iterable[str]) -> dict[str, str]:
    """Of those that are there now. A pipe is left for the job to read."""
    digests = {}
    for name in names:
        with suppress(OSError, ValueError):
            path = Path(os.path.expanduser(name))
            if path.is_file() and path.stat().st_size <= _MOST_CONFIG_BYTES:
                digests[name] = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return digests


def _loads_from_folder(tree: ast.AST) -> bool | None:
    def is_joined(path: ast.expr) -> bool:
        if isinstance(path, ast.Call):
            return called_name(path) in ("join", "Path") and len(path.args) > 1
        return isinstance(path, ast.JoinedStr | ast.BinOp)

    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    loads = (x for x in calls if re.search(r"(torch\.load|load_file)$", ast.unparse(x.func)))
    found = {is_joined(x.args[0]) for x in loads if not isinstance(x.args[0], ast.Constant)}
    return found.pop() if len(found) == 1 else None


def read_hints(command: Command, file: ScriptFile, named_resume_flag: str | None) -> ScriptHints:
    source = file.source
    flag, trains_repeatedly, loads_from_folder, outputs = None, False, None, frozenset[str]()
    if tree := file.tree:
        with suppress(RecursionError):
            flag, trains_repeatedly = _resume_flag(tree), _trains_repeatedly(tree)
            loads_from_folder, outputs = _loads_from_folder(tree), _output_variables(tree)
    if named_resume_flag:
        flag = (named_resume_flag, True)
    text = source.decode(errors="replace")
    return ScriptHints(
        digest=hashlib.sha256(source).hexdigest()[:16],
        config_digest=_config_digest(command, text),
        variables=frozenset(re.findall(r"""(?:["']|\$\{?)([A-Z][A-Z0-9_]+)\b""", text)),
        resume_flag=flag[0] if flag else None,
        resume_flag_takes_path=bool(flag and flag[1]),
        resumes_itself=CHECKPOINT_VARIABLE in text or "load_state(" in text,
        saves_state="save_state(" in text,
        trains_repeatedly=trains_repeatedly,
        config_files=_named_config_files(command),
        output_variables=outputs,
        loads_from_folder=loads_from_folder,
    )
