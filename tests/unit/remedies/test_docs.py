"""The manual's tables and messages are the code's, and its links lead somewhere."""

import ast
import re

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


def strings_in_the_source():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("safelaunch/**/*.py"))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    ]


def test_each_message_under_troubleshooting_is_one_that_we_print():
    lines = (ROOT / "docs/troubleshooting.md").read_text().splitlines()
    cells = [line.split(" | ")[0] for line in lines if line.startswith("| `")]
    messages = [message for cell in cells for message in re.findall(r"`(.+?)`", cell)]
    assert len(messages) >= len(cells) > 0
    source = "\n".join(strings_in_the_source())
    parts = [part.strip() for message in messages for part in message.split("…")]
    assert [part for part in parts if part not in source] == []


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_in_the_manual_resolves():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:)(.+?)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme
    ] == []
