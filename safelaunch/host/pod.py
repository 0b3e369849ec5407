"""What a Kubernetes pod takes with it when it is replaced."""

import os
from collections.abc import Mapping
from pathlib import Path

from safelaunch.host.mounts import read_mounts
from safelaunch.host.policy import pod_storage


def is_in_a_pod(environ: Mapping[str, str]) -> bool:
    return "KUBERNETES_SERVICE_HOST" in environ


def lost_with_the_pod(folders: Mapping[str, Path]) -> list[str]:
    """A phrase for each of these, given by what it holds, that a new pod would not have."""
    mounts = read_mounts()
    return [
        f"{contents} in {folder.absolute()}, which is {storage}"
        for contents, folder in folders.items()
        if (storage := pod_storage(Path(os.path.realpath(folder)), mounts))
    ]
