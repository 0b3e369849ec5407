"""Which of the agent's hooks fit the installed libraries, found by installing them for real."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from importlib import metadata
from pathlib import Path

from safelaunch.doctor.policy import HookFit, PatchFit, hook_fit
from safelaunch.host.files import read_text
from safelaunch.protocol import SOCKET_NAME, Proceed
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.process import Hello, Welcome
from safelaunch.ranks.server import Server
from safelaunch.supervisor.invocation import job_environment

_LIBRARIES = ("torch", "accelerate", "transformers", "deepspeed", "diffusers")
_NO_TELEMETRY = {"DO_NOT_TRACK": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
_TIMEOUT_S = 600  # importing torch from a cold network file system takes minutes


def _installed() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _serve(probe: subprocess.Popen[bytes], server: Server) -> None:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline_s:
        has_ended = probe.poll() is not None
        heard = list(server.receive(0.05))
        for process, message in heard:
            if isinstance(message, Hello):
                process.answer(Welcome(seed=0, adjustments={}, lifeline=None))
            elif process.awaits_answer:
                process.answer(Proceed())
        if has_ended and not heard:
            break


def try_hooks(
    runtime_folder: Path, environ: Mapping[str, str]
) -> tuple[list[HookFit], list[PatchFit]]:
    """By library, and by patch."""
    environ = {**environ, **_NO_TELEMETRY}
    answer = runtime_folder / "hooks.json"
    with (
        closing(Server(runtime_folder / SOCKET_NAME)) as server,
        subprocess.Popen(
            [sys.executable, "-m", "safelaunch.doctor.probe", answer],
            env=job_environment(environ, runtime_folder, attempt=1, seed=0, checkpoint=None),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as probe,
    ):
        try:
            _serve(probe, server)
        finally:
            probe.kill()
    patches = [PatchFit(**row) for row in json.loads(read_text(answer) or "[]")]
    libraries = _installed().items()
    return [hook_fit(*each, patches, probe.returncode) for each in libraries], patches
