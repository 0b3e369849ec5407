"""`safelaunch doctor`: what this machine allows, and how to get more."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from safelaunch.cli.console import show
from safelaunch.cli.parser import Parser, settings_of
from safelaunch.doctor.policy import Finding, Machine, PatchFit, examine
from safelaunch.errors import UsageError
from safelaunch.wording import printable


def _document(machine: Machine, findings: Sequence[Finding]) -> dict[str, object]:
    supply, shm = machine.swap.supply, machine.shm_bytes
    return {
        "schema": 1,
        "budget": {"bytes": machine.budget.bytes, "source": machine.budget.source},
        "containment": {
            "kind": machine.containment,
            "cgroup_version": machine.cgroup and machine.cgroup.version,
            "obstacle": machine.obstacle or None,
        },
        "swap": {
            "total_bytes": supply.total_bytes,
            "free_bytes": supply.free_bytes,
            "usable_bytes": supply.room_bytes,
        },
        "shm": shm and {"total_bytes": shm[0], "free_bytes": shm[1]},
        "slurm": machine.slurm and asdict(machine.slurm),
        "hooks": list(map(asdict, machine.hooks)),
        "patches": list(map(asdict, machine.patches)),
        "findings": list(map(asdict, findings)),
    }


def _lines(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        yield f"{'ok' if finding.ok else '!!'}  {finding.topic:<13}{finding.text}"
        yield from (f"{'':<19}{fix}" for fix in finding.fixes)


def _patch_table(patches: Sequence[PatchFit]) -> Iterator[str]:
    if patches:
        yield from ("", f"{'':<4}{'feature':<20}patch")
    for each in patches:
        note = each.problem or each.remark
        row = f"{'!!' if each.problem else 'ok'}  {each.feature:<20}{each.module}.{each.target}"
        yield f"{row}: {note}" if note else row


def show_doctor(argv: Sequence[str]) -> int:
    parser = Parser("doctor", "Say what this machine allows a job.", reads_journals=False)
    parser.add_argument("--json", action="store_true", help="print JSON")
    depth = parser.add_mutually_exclusive_group()
    about = "leave out the hooks, and their imports"
    depth.add_argument("--quick", action="store_true", help=about)
    about = "kill and resume small real jobs, on this machine's devices and in this folder"
    depth.add_argument("--self-test", "--self_test", action="store_true", help=about)
    arguments = parser.parse_args(argv)
    if sys.platform != "linux":
        raise UsageError("off Linux there is nothing to examine: jobs pass straight through")
    settings = settings_of(arguments)
    if arguments.self_test:
        from safelaunch.cli.self_test import show_self_test

        return show_self_test(as_json=arguments.json)
    from safelaunch.doctor.survey import survey

    try:
        machine = survey(settings, os.environ, with_hooks=not arguments.quick)
    except OSError as error:
        raise UsageError(f"cannot use {error.filename}: {error.strerror}") from error
    findings = examine(machine)
    if arguments.json:
        print(json.dumps(_document(machine, findings), indent=2))
    else:
        show("\n".join(map(printable, [*_lines(findings), *_patch_table(machine.patches)])))
    return 0
