import ast
import re

from tests import harness
from tests.e2e.support import DIRECT

# A library whose hook cannot be installed.
SCRIPT = "import os; print(os.getpid()); import accelerate.accelerator"


def test_a_hooks_failure_can_be_looked_into(tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/accelerator.py").touch()
    (tmp_path / "accelerate/__init__.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    quiet = harness.safelaunch([*DIRECT, "train.py"], tmp_path)
    assert "going on without" in quiet.said and "Traceback" not in quiet.stderr

    run = harness.safelaunch(["--debug-log", "debug.log", *DIRECT, "train.py"], tmp_path)
    assert (run.status, run.stderr.count("\n")) == (0, quiet.stderr.count("\n"))
    entries = re.split(r"^[-\d :,]+ pid ", (tmp_path / "debug.log").read_text(), flags=re.MULTILINE)
    of_the_agent = [each for each in entries if each.startswith(f"{run.stdout.strip()}:")]
    assert any("Traceback" in each and "Accelerator" in each for each in of_the_agent)
    assert any("decided:" in each for each in set(entries) - set(of_the_agent))


def test_a_log_that_cannot_be_written_is_refused(tmp_path):
    run = harness.safelaunch(["--debug-log", "gone/log", *DIRECT, "-c", ""], tmp_path)
    assert (run.status, run.stderr.count("\n"), "cannot write gone/log" in run.said) == (2, 1, True)


def is_silent(handler):
    nodes = [each for line in handler.body for each in ast.walk(line)]
    called = {ast.unparse(each.func) for each in nodes if isinstance(each, ast.Call)}
    is_logged = any(each.endswith("log_swallowed") for each in called)
    return not is_logged and not any(isinstance(each, ast.Raise) for each in nodes)


def test_no_exception_is_swallowed_past_the_log():
    # These run where the log's module cannot be imported, or are the log and the last handler.
    exempt = ("debug.py", "sitecustomize.py", "flag_probe.py", "main.py")
    silent = []
    for path in (harness.ROOT / "safelaunch").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name not in exempt else ():
            is_import = isinstance(node, ast.ImportFrom) and node.module == "contextlib"
            if is_import and "suppress" in [each.name for each in node.names]:
                silent.append(f"{path}:{node.lineno}")
            if isinstance(node, ast.ExceptHandler) and is_silent(node):
                silent.append(f"{path}:{node.lineno}")
    assert silent == []
