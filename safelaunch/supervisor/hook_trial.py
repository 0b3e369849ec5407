"""Which of the agent's hooks fit the installed libraries, found by installing them for real."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

from safelaunch.host.cgroups import read_text
from safelaunch.policy.doctor_facts import HookFit
from safelaunch.protocol import SOCKET_NAME, Notice, Proceed
from safelaunch.protocol.process import Hello, Welcome
from safelaunch.supervisor.invocation import job_environment
from safelaunch.supervisor.server import Server

_LIBRARIES = ("torch", "accelerate", "transformers", "deepspeed", "diffusers")
_TIMEOUT_S = 600  # importing torch from a cold network file system takes minutes


def _installed() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _notices_of(probe: subprocess.Popen[bytes], server: Server) -> list[str]:
    notices = []
    deadline_s = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline_s:
        has_ended = probe.poll() is not None
        heard = list(server.receive(0.05))
        for process, message in heard:
            if isinstance(message, Hello):
                process.answer(Welcome(seed=0, adjustments={}, lifeline=None))
            elif isinstance(message, Notice):
                notices.append(message.text)
            elif process.awaits_answer:
                process.answer(Proceed())
        if has_ended and not heard:
            break
    return notices


def try_hooks(runtime_folder: Path, environ: Mapping[str, str]) -> list[HookFit]:
    versions = _installed()
    answer = runtime_folder / "hooks.json"
    with (
        closing(Server(runtime_folder / SOCKET_NAME)) as server,
        subprocess.Popen(
            [sys.executable, "-m", "safelaunch.job.hook_probe", answer, *versions],
            env=job_environment(environ, runtime_folder, attempt=1, seed=0, checkpoint=None),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as probe,
    ):
        try:
            notices = _notices_of(probe, server)
        finally:
            probe.kill()
    errors: dict[str, str] = json.loads(read_text(answer) or "{}")
    fits = []
    for library, version in versions.items():
        modules = sorted(name for name in errors if name.split(".")[0] == library)
        problems = [f"the hooks in {name}: {errors[name]}" for name in modules if errors[name]]
        problems += [
            text.removeprefix("going on without ") for text in notices if f" in {library}" in text
        ]
        if not errors:
            problems.append(f"any hook: the imports ended with status {probe.returncode}")
        fits.append(HookFit(library, version, tuple(modules), tuple(problems)))
    return fits
