"""Where the agent begins, from the .pth file or from sitecustomize."""

import functools
import importlib
import os

from safelaunch.agent import launcher, life, seeds, shield, stacks, workers
from safelaunch.agent.hooks import stepping_aside
from safelaunch.agent.link import link, started_by_a_rank
from safelaunch.protocol import RUNTIME_DIR_VARIABLE, SOCKET_NAME

_FEATURES = (
    "loading",
    "engines",
    "facts",
    "loaders",
    "outputs",
    "trainer",
    "loop",
    "trackers",
    "tuning",
    "build_locks",
)


@functools.cache
def start() -> None:
    if started_by_a_rank():
        workers.install_in_child()
        return
    runtime_folder = os.environ[RUNTIME_DIR_VARIABLE]
    welcome = link.connect(os.path.join(runtime_folder, SOCKET_NAME))
    if welcome is None:  # another node, or a process that has outlived the job
        return
    with stepping_aside("ending the ranks with safelaunch"):
        if welcome.lifeline:
            life.die_with_supervisor(welcome.lifeline)
    if welcome.is_launcher:
        launcher.spare_the_collector()
    life.report_endings()
    with stepping_aside("saving on a signal"):
        shield.install()
        workers.install()
    with stepping_aside("the ranks' stacks"):
        stacks.install(runtime_folder)
    seeds.install(welcome.seed)
    for feature in _FEATURES:
        with stepping_aside(f"the agent's {feature} hooks"):
            importlib.import_module(f"safelaunch.agent.{feature}").install()
