"""Reads the example Jobs as Kubernetes would."""

import yaml

from tests import harness

EXAMPLES = ("single-node", "multi-node")


def documents_in(example):
    text = (harness.ROOT / "configs" / "kubernetes" / f"{example}.yaml").read_text()
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


def job_in(example):
    return documents_in(example)["Job"]


def container_of(job):
    (container,) = job["spec"]["template"]["spec"]["containers"]
    return container


def arguments_of(job, index, script):
    container = container_of(job)
    assert container["command"] == ["safelaunch"]
    words = (each.replace("$(JOB_COMPLETION_INDEX)", str(index)) for each in container["args"])
    return [str(script) if each == "/app/train.py" else each for each in words]


def action_on(job, status):
    """For a pod that was not disrupted. The first rule that matches decides."""
    for rule in job["spec"]["podFailurePolicy"]["rules"]:
        codes = rule.get("onExitCodes")
        if codes and (status in codes["values"]) == {"In": True, "NotIn": False}[codes["operator"]]:
            return rule["action"]
    return "Count"
