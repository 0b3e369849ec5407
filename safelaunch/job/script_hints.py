"""What the script's text says about resuming. None of it is run."""

import ast
import hashlib
import os
import re
import shutil
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.policy.script import ScriptHints
from safelaunch.protocol import CHECKPOINT_VARIABLE
from safelaunch.sizes import MIB

_MOST_SCRIPT_BYTES = 2 * MIB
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
_REPEATERS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)


def check_script_exists(command: Command) -> None:
    if command.is_module:
        return
    if command.is_program:
        if shutil.which(command.script) is None:
            exists = os.path.isfile(command.script)
            problem = "is not an executable on PATH" if exists else "was not found on PATH"
            raise UsageError(f"the program {command.script} {problem}")
    elif not os.path.exists(command.script):
        raise UsageError(f"the script {command.script} does not exist")


def _module_file(name: str) -> Path | None:
    stems = (Path(folder, *name.split(".")) for folder in ("", *sys.path))
    files = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__main__.py"))
    return next(filter(os.path.isfile, files), None)


def _script_file(command: Command) -> Path | None:
    if command.is_module:
        return _module_file(command.script)
    if not command.is_program:
        return Path(command.script)
    words = (command.script, *command.script_args)
    if words[1:2] == ("-m",) and len(words) > 2:
        return _module_file(words[2])
    scripts = (word for word in words if word.endswith((".py", ".sh")) and os.path.isfile(word))
    return Path(next(scripts, shutil.which(command.script) or command.script))


def _resume_flag(tree: ast.AST) -> tuple[str, bool] | None:
    """The flag, and whether it takes a path."""
    found: dict[str, tuple[str, bool]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _called_name(node) in ("add_argument", "option"):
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


def _called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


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
            name = _called_name(node)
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
                if path.is_file() and path.stat().st_size <= _MOST_SCRIPT_BYTES:
                    digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def read_hints(command: Command, named_resume_flag: str | None) -> ScriptHints:
    source = b""
    if path := _script_file(command):
        with suppress(OSError), open(path, "rb") as file:
            source = file.read(_MOST_SCRIPT_BYTES)
    flag, trains_repeatedly = None, False
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(source)
        flag, trains_repeatedly = _resume_flag(tree), _trains_repeatedly(tree)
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
    )
