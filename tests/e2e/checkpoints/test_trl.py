"""TRL's own programs, unmodified, each killed between two saves and inside one."""

from tests import harness
from tests.trainers.trial import Trial, flags, trainer_arguments, write_rows

QUICK = {"PYTHONPATH": harness.ROOT / "tests/trainers/quick_imports"}


def trl_flags(folder, *columns, ranks=1):
    data = write_rows(folder / "data/train.jsonl", 24, *columns).parent
    model = harness.tiny_model()
    return flags(model_name_or_path=model, dataset_name=data, **trainer_arguments(ranks))


def test_sft_from_the_command_line(tmp_path):
    command = ["trl", "sft", *trl_flags(tmp_path, "text")]
    Trial(tmp_path, command, ranks=1, sole_script="sft.py", env=QUICK).check_is_exact()


def test_the_dpo_script(tmp_path):
    words = trl_flags(tmp_path, "prompt", "chosen", "rejected")
    command = ["python", "-m", "trl.scripts.dpo", *words]
    Trial(tmp_path, command, ranks=1, sole_script="trl.scripts.dpo", env=QUICK).check_is_exact()
