"""The manual's tables are the code's."""

from safelaunch.causes import Cause
from safelaunch.remedies.table import REMEDIES
from safelaunch.settings import FIELDS, flag_of, resolve_settings
from tests.harness import ROOT


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in FIELDS if f"| `{flag_of(name)}" not in page] == []


def test_the_remedy_table_is_documented_row_for_row():
    lines = [line for page in ROOT.glob("docs/*.md") for line in page.read_text().splitlines()]
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| `")]
    documented = {(row[0], *row[2:]) for row in rows}
    assert {(f"`{each.name}`", each.saves, each.costs) for each in REMEDIES} <= documented


def test_every_cause_is_documented():
    lines = (ROOT / "docs/recovery.md").read_text().splitlines()
    rows = [line.split("|")[1].strip() for line in lines if line.startswith("| ")]
    causes = {value for name, value in vars(Cause).items() if name.isupper()} - {Cause.SUCCESS}
    assert causes - {name for row in rows for name in row.split(", ")} == set()


def test_the_example_settings_file_is_valid():
    settings = resolve_settings({"settings": str(ROOT / "configs/safelaunch.yaml")}, {})
    assert settings.memory_limit == "90%"
