"""Where the agent begins, from the .pth file or from sitecustomize."""

import functools
import os

from safelaunch.agent import hooks
from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.files import tracker
from safelaunch.agent.frameworks.loop import adapter
from safelaunch.agent.link import link, started_by_a_rank
from safelaunch.agent.patches import PATCHES
from safelaunch.agent.process import life, signals, stacks, startup
from safelaunch.protocol import RUNTIME_DIR_VARIABLE, SOCKET_NAME, debug


@functools.cache
def start() -> None:
    if started_by_a_rank():
        signals.install_in_child()
        return
    debug.log("the agent starts")  # opens the log now, and never from inside the audit hook
    runtime_folder = os.environ[RUNTIME_DIR_VARIABLE]
    welcome = link.connect(os.path.join(runtime_folder, SOCKET_NAME))
    if welcome is None:  # another node, or a process that has outlived the job
        return
    with best_effort("ending the ranks with safelaunch"):
        if welcome.lifeline:
            life.die_with_supervisor(welcome.lifeline)
    if welcome.is_launcher:
        startup.spare_the_collector()
    life.say_goodbye_at_exit()
    with best_effort(Feature.SIGNALS):
        signals.install()
    with best_effort("the ranks' stacks"):
        stacks.install(runtime_folder)
    if not welcome.is_launcher:
        for folder in welcome.checkpoint_folders:
            tracker.watch(folder)
        tracker.file_saves_in = welcome.file_saves_in
    adapter.install(welcome)
    hooks.install(PATCHES)
