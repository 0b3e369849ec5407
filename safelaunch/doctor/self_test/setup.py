"""What the self-test runs on: the versions, the devices and the file system."""

import json
import platform
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from safelaunch.doctor.self_test.workspace import Workspace
from safelaunch.host.files import read_text
from safelaunch.host.mounts import file_system_of
from safelaunch.protocol.debug import suppress

SCRIPTS = Path(__file__).with_name("jobs")
_LIBRARIES = ("safelaunch", "torch", "accelerate", "transformers")


@dataclass(frozen=True)
class Setup:
    versions: dict[str, str]  # of what is installed
    gpus: list[str] | None  # None if torch could not say
    ranks: int
    file_system: str
    system: str


def _library_versions() -> dict[str, str]:
    versions = {}
    for library in filter(find_spec, _LIBRARIES):
        versions[library] = "of unknown version"
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def read_setup(workspace: Workspace) -> Setup:
    answer = workspace.folder / "devices.json"
    workspace.run([sys.executable, str(SCRIPTS / "devices.py"), str(answer)], workspace.folder)
    devices = json.loads(read_text(answer) or '{"gpus": null, "versions": {}}')
    versions = {"Python": platform.python_version(), **_library_versions(), **devices["versions"]}
    if driver := re.search(r" (\d+\.[\d.]+) ", read_text(Path("/proc/driver/nvidia/version"))):
        versions["driver"] = driver[1]
    return Setup(
        versions=versions,
        gpus=devices["gpus"],
        ranks=len(devices["gpus"] or ()) or 1,
        file_system=file_system_of(workspace.folder),
        system=platform.platform(),
    )
