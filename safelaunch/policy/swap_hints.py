"""What to tell a user whose job swap could carry, with the commands that provide it."""

import shlex
from dataclasses import dataclass

from safelaunch.policy.swap import NEARLY_ALL, SPIKE_PHASES, Spike, SwapSupply
from safelaunch.sizes import format_size, size_word

SWAPPINESS_COMMAND = "sudo sysctl vm.swappiness=10"


@dataclass(frozen=True)
class SwapSituation:
    supply: SwapSupply
    setting: str | int = "auto"
    swaps_at_its_limit: bool = True  # false under a swappiness of 0
    new_file: str | None = None  # where one of the needed size could go
    is_root: bool = False
    has_swap_file: bool = False  # by --swap-file


def commands_to_add(size_bytes: int, path: str, *, is_root: bool) -> str:
    file, sudo = shlex.quote(path), "" if is_root else "sudo "
    steps = (f"fallocate -l {size_word(size_bytes)}", "chmod 600", "mkswap", "swapon")
    return " && ".join(f"{sudo}{step} {file}" for step in steps)


def command_to_allow(supply: SwapSupply) -> str:
    no_limit = "max" if supply.limit_file.endswith("swap.max") else "-1"
    return f"echo {no_limit} | sudo tee {shlex.quote(supply.limit_file)}"


def _steps_to_get(size_bytes: int, situation: SwapSituation) -> list[str]:
    supply, setting = situation.supply, situation.setting
    steps = []
    if supply.free_bytes < size_bytes * NEARLY_ALL and not situation.has_swap_file:
        if situation.new_file is None:
            return ["but no local disk here has room for that"]
        commands = commands_to_add(size_bytes, situation.new_file, is_root=situation.is_root)
        steps.append(f"add it with: {commands}")
        if situation.is_root:
            flags = f"--swap-file {shlex.quote(situation.new_file)} --swap {size_word(size_bytes)}"
            steps.append(f"or for one run, with {flags}")
    if supply.within_limits(size_bytes) < size_bytes * NEARLY_ALL:
        steps.append(
            f"a cgroup above the job allows {format_size(supply.within_limits(size_bytes))} of"
            f" swap; on the host, lift that with: {command_to_allow(supply)}"
        )
    if not situation.swaps_at_its_limit:
        steps.append(f"swappiness is 0, so a full cgroup does not swap: {SWAPPINESS_COMMAND}")
    if setting == "off" or (isinstance(setting, int) and setting < size_bytes):
        steps.append(f"allow it with --swap {size_word(size_bytes)}")
    return steps


def hint_lines(spike: Spike, situation: SwapSituation | None) -> list[str]:
    """Without a situation, as when planning for another machine, there are no commands."""
    if spike.is_too_pinned:
        return [
            f"swap would not help: about {format_size(spike.pinned_bytes)} is pinned, and cannot"
            " be swapped out; setting pin_memory to false frees some of that"
        ]
    if spike.phase not in SPIKE_PHASES:
        return ["swap is no cure: steady training would live in it, and be many times slower"]
    size = format_size(spike.swap_bytes)
    first = f"about {size} of swap would carry the job over its {spike.phase} phase"
    first += " (a guess)" if spike.is_guess else ""
    if spike.pinned_bytes:
        first += f", while the {format_size(spike.pinned_bytes)} that is pinned stays in RAM"
    if situation is None:
        return [first]
    steps = _steps_to_get(spike.swap_bytes, situation)
    return [first, *steps] if steps else [f"{first}, and that much is to be had"]
