"""What the script's text says about resuming. None of it is run."""

import ast
import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from safelaunch.job.command import Command
from safelaunch.job.literals import called_name
from safelaunch.job.script_file import source_of, syntax_tree
from safelaunch.policy.script import ScriptHints
from safelaunch.protocol import CHECKPOINT_VARIABLE
from safelaunch.sizes import MIB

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
_REPEATERS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)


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


def read_hints(command: Command, named_resume_flag: str | None) -> ScriptHints:
    source = source_of(command)
    flag, trains_repeatedly = None, False
    if tree := syntax_tree(source):
        with suppress(RecursionError):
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
