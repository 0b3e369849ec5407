"""Making room for a limited child on cgroup v2, and setting its limits.

A group that holds processes cannot limit its children. So they move to a leaf beneath it, where
every limit still binds them, and the last launch to end moves them back.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safelaunch.host.held import is_held
from safelaunch.memory.cgroups.reading import Cgroup
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.locks import lock_within

LEAF_NAME = "safelaunch-leaf"
_SUBTREE = "cgroup.subtree_control"
_SLURMS = re.compile(r"/job_\d+(/|$)|slurmstepd\.scope")
_LOCK_TIMEOUT_S = 15  # a launch holds it for milliseconds, unless it has been suspended
_MOVING_ROUNDS = 20  # processes may fork while we move them


def home_of(own: Cgroup) -> Cgroup:
    """The group that this process was started in, before any launch moved it to the leaf."""
    is_leaf = own.path.name == LEAF_NAME and own.path != own.mount
    return Cgroup(own.version, own.mount, own.path.parent) if is_leaf else own


def limits_children(group: Cgroup) -> bool:
    return "memory" in group.read(_SUBTREE).split()


def is_systemds(group: Cgroup) -> bool:
    """A unit that systemd has not marked as delegated, as it does from version 251."""
    if group.path.suffix not in (".scope", ".service") or group.path == group.mount:
        return False
    for mark in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return os.getxattr(group.path, mark) != b"1"
    return True


def _holds_only_our_processes(group: Cgroup) -> bool:
    import psutil

    ours = {os.getpid(), *(each.pid for each in psutil.Process().children(recursive=True))}
    return set(map(int, group.read("cgroup.procs").split())) <= ours


def _check_writable(home: Cgroup) -> None:
    if "memory" not in home.read("cgroup.controllers").split():
        raise OSError(errno.EPERM, f"the memory controller is not enabled for {home.name}")
    if os.statvfs(home.path).f_flag & os.ST_RDONLY:
        raise OSError(errno.EROFS, "cgroups are mounted read-only")
    if not all(os.access(home.path / name, os.W_OK) for name in (".", "cgroup.procs", _SUBTREE)):
        raise OSError(errno.EPERM, f"{home.name} is not delegated to this user")


def _check_ours_to_split(home: Cgroup) -> None:
    """Root may write anywhere, but these managers put processes in their groups as they please."""
    if not home.read("cgroup.type"):  # the machine's own root, whose settings are machine-wide
        raise OSError(errno.EPERM, "the memory controller is not enabled for any cgroup")
    if _SLURMS.search(home.name):
        raise OSError(errno.EPERM, "Slurm delegates none")
    if is_systemds(home) and not (home.path.suffix == ".scope" and _holds_only_our_processes(home)):
        raise OSError(errno.EPERM, f"systemd has not delegated {home.path.name}")


@contextmanager
def _locked(home: Cgroup) -> Iterator[None]:
    with open(home.path / _SUBTREE) as file:
        lock_within(file.fileno(), _LOCK_TIMEOUT_S)
        yield


def _empty_into(source: Cgroup, target: Path) -> None:
    for _ in range(_MOVING_ROUNDS):
        # A process in another PID namespace is listed as 0, which would mean "us".
        pids = set(source.read("cgroup.procs").split()) - {"0"}
        if not pids:
            return
        for pid in pids:
            with suppress(ProcessLookupError):
                (target / "cgroup.procs").write_text(pid)


def _merge_if_idle(home: Cgroup) -> None:
    leaf = home.child(LEAF_NAME)
    with suppress(OSError):
        if leaf.path.exists() and not any(map(is_held, home.path.iterdir())):
            stop_limiting_children(home)
            _empty_into(leaf, home.path)
            leaf.path.rmdir()


@contextmanager
def room_for_a_child(home: Cgroup) -> Iterator[None]:
    """Make the child inside this block. Raises OSError, with the reason, where we may not."""
    _check_writable(home)
    with _locked(home):
        try:
            if not limits_children(home):
                _check_ours_to_split(home)
                home.child(LEAF_NAME).path.mkdir(exist_ok=True)
                _empty_into(home, home.path / LEAF_NAME)
                (home.path / _SUBTREE).write_text("+memory")
            yield
        except OSError:
            _merge_if_idle(home)
            raise


def merge_if_idle(home: Cgroup) -> None:
    """Put the group back as it was, unless another launch still has a job there."""
    if home.child(LEAF_NAME).path.exists():
        with suppress(OSError), _locked(home):
            _merge_if_idle(home)


def stop_limiting_children(group: Cgroup) -> None:
    (group.path / _SUBTREE).write_text("-memory")


def accounts_for_swap(group: Cgroup) -> bool:
    return (group.path / "memory.swap.max").exists()


def set_limits(group: Cgroup, limit_bytes: int, swap_bytes: int | None) -> None:
    """Never `memory.high`: once swap is full or absent, it stalls the job for ever."""
    if accounts_for_swap(group):
        (group.path / "memory.swap.max").write_text(
            "max" if swap_bytes is None else str(swap_bytes)
        )
    (group.path / "memory.max").write_text(str(limit_bytes))
