import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.job.flag_table import Flag, FlagTable
from safelaunch.job.policy import ScriptHints, with_resume_flag
from safelaunch.job.script_file import load_script
from safelaunch.job.script_hints import read_hints
from safelaunch.job.split import split_command
from safelaunch.settings import resolve_settings
from safelaunch.sizes import GIB, parse_count, parse_size
from tests.jobs.plan_reading import write

TABLES = {
    "accelerate": FlagTable(
        {
            "-m": Flag("module", False),
            "-q": Flag("quiet", False),
            "--num_processes": Flag("num_processes", True),
            "--max_restarts": Flag("max_restarts", True),
        }
    ),
    "torchrun": FlagTable({"--nproc_per_node": Flag("nproc_per_node", True)}, abbreviates=True),
    "deepspeed": FlagTable({"--launcher": Flag("launcher", True), "-H": Flag("hostfile", True)}),
}


def split(words):
    words = words.split() if isinstance(words, str) else words
    return split_command(words, lambda ours: ours.get("launcher", "accelerate"), TABLES.__getitem__)


@pytest.mark.parametrize(
    "line, launcher, launcher_args, script",
    [
        (
            "-m --retries 2 --num_processes 2 pkg.train",
            "accelerate",
            "-m --num_processes 2",
            "pkg.train",
        ),
        ("-qm --max_restarts 3 -- pkg.train", "accelerate", "-qm --", "pkg.train"),
        ("--nproc 2 --launcher torchrun x.py", "torchrun", "--nproc 2", "x.py"),
        (
            "--launcher=deepspeed --launcher pdsh -Hhosts x.py",
            "deepspeed",
            "--launcher pdsh -Hhosts",
            "x.py",
        ),
        ("--launcher none axolotl train", "none", "", "axolotl"),
        ("--num_processes=2 x.py --launcher none", "accelerate", "--num_processes=2", "x.py"),
    ],
)
def test_where_the_script_begins(line, launcher, launcher_args, script):
    command = split(line)[1]
    assert (command.launcher, " ".join(command.launcher_args), command.script) == (
        launcher,
        launcher_args,
        script,
    )


@given(st.lists(st.sampled_from(["--", "-h", "--fresh", "--launcher", "none", "-m"]) | st.text()))
def test_everything_after_the_script_is_the_scripts(script_args):
    ours, command = split(["--force", "--num_processes", "2", "x.py", *script_args])
    assert (ours, command.script_args) == ({"force": "true"}, tuple(script_args))


def test_accelerate_takes_no_abbreviations():
    with pytest.raises(UsageError, match="did you mean --num_processes"):
        split("--num_proc 2 x.py")


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "retries: 1\nmemory-limit: 1G\nrun_id: file\nshare_weights: off\nfresh: true\n"
    (tmp_path / "safelaunch.yaml").write_text(text)
    variables = {"SAFELAUNCH_RETRIES": "2", "SAFELAUNCH_RUN_ID": "variable"}
    settings = resolve_settings({"retries": "3", "resume": "true"}, variables)
    assert (settings.retries, settings.run_id, settings.memory_limit) == (3, "variable", "1G")
    assert (settings.share_weights, settings.resume, settings.fresh) == ("off", True, False)


@pytest.mark.parametrize("text", ["64G", "64GiB", "64gb", "65536M", " 64 G ", "50%", "0.0625T"])
def test_sizes_are_binary(text):
    assert parse_size(text, whole_bytes=128 * GIB) == 64 * GIB


@pytest.mark.parametrize("text", ["", "64", "-1G", "0G", "101%", "1,5G", "nanG", "1e400G"])
def test_nonsense_sizes_are_refused(text):
    with pytest.raises(ValueError, match="is not"):
        parse_size(text, whole_bytes=GIB)


def test_parameter_counts_are_decimal():
    assert [parse_count(text) for text in ("7B", "350m", "1.5e9")] == [7e9, 35e7, 15e8]


def hints_of(tmp_path, source):
    (tmp_path / "x.py").write_text(source)
    command = Command("accelerate", (), {}, "x.py", ())
    return read_hints(command, load_script(command, tmp_path), None)


@pytest.mark.parametrize(
    ("line", "found", "arguments", "is_own"),
    [
        ("python -u x.py --a 1", "x.py", "--a 1", True),
        ("python -u -m pkg --a 1", "pkg/__main__.py", "--a 1", True),
        ("python -m json.tool", "json/tool.py", "", False),
        ("./x.py --a 1", "x.py", "--a 1", True),
        ("torchrun --standalone x.py", "x.py", "--standalone x.py", False),
        ("torchrun -m pkg", "pkg/__main__.py", "-m pkg", False),
    ],
)
def test_the_script_is_found_behind_a_program(tmp_path, line, found, arguments, is_own):
    write(tmp_path, {"x.py": "a = 1", "pkg/__main__.py": "b = 2"})
    program, *words = line.split()
    file = load_script(Command("none", (), {}, program, tuple(words)), tmp_path)
    assert file.path.match(found) and file.tree
    assert (file.arguments, file.is_own) == (tuple(arguments.split()), is_own)


@pytest.mark.parametrize(
    "source, flag, takes_path",
    [
        (
            "p.add_argument('--resume'); p.add_argument('-r', '--resume-from')",
            "--resume-from",
            True,
        ),
        ("p.add_argument('--resume', action='store_true')", "--resume", False),
        ("p.add_argument('--resume', type=int)", None, False),
        (
            "@dataclass\nclass A:\n    resume_from_checkpoint: str | None",
            "--resume_from_checkpoint",
            True,
        ),
        ("p.add_argument('--resume', type=str2bool)", None, False),
        ("p.add_argument('--resume', action=argparse.BooleanOptionalAction)", "--resume", False),
        ("def broken(", None, False),
    ],
)
def test_the_resume_flag_is_found(tmp_path, source, flag, takes_path):
    hints = hints_of(tmp_path, source)
    assert (hints.resume_flag, hints.resume_flag_takes_path) == (flag, takes_path)


@pytest.mark.parametrize(
    "source, repeats",
    [
        ("model.train(); trainer.train()", False),
        ("if a:\n    trainer.train(x)\nelse:\n    trainer.train()", False),
        ("a.train(); b.train()", True),
        ("def fold():\n    Trainer(model).train()\nfor k in folds:\n    fold()", True),
    ],
)
def test_several_train_calls_are_foreseen(tmp_path, source, repeats):
    assert hints_of(tmp_path, source).trains_repeatedly == repeats


@pytest.mark.parametrize(
    "flag, before, after",
    [
        ("--from", "--from old --lr 1", "--lr 1 --from new"),
        ("--from", "--from=old -- rest", "--from new -- rest"),
        ("--from", "--from --lr 1", "--lr 1 --from new"),
        ("ckpt=", "ckpt=old lr=1", "lr=1 ckpt=new"),
    ],
)
def test_our_checkpoint_replaces_the_users(flag, before, after):
    assert with_resume_flag(before.split(), ScriptHints(resume_flag=flag), "new") == after.split()
