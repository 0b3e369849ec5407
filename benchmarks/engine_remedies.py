"""What the remedies that change DeepSpeed's settings save, where a CPU can show it.

ZeRO-3 with offload, on two ranks, with the light ways off. Needs the right to make memory cgroups
and 4 GiB of RAM. Exits 1 if a remedy saves nothing.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.engine_support import (
    EXACT_MALLOC,
    OFFLOAD,
    TRAIN,
    Watched,
    launcher_with,
    llama,
    watch,
    words,
)

LEAST_SAVING_BYTES = 10 * MIB


def run(remedies: list[str], folder: Path, *flags: str, **options: object) -> Watched:
    """The model is cast as it loads, or all ranks would map the same file."""
    options |= {"model": llama("50M"), "dtype": "float32", "zero": OFFLOAD}
    job = words("deepspeed-3", "-".join(["out", *remedies]), *flags, **options)
    launcher = [*launcher_with(remedies), "--light-engine", "off", "--share-weights", "off"]
    watched = watch([*launcher, *harness.ddp_flags(2), TRAIN, *job], folder, EXACT_MALLOC)
    watched.result.ok()
    return watched


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not harness.can_make_cgroups():
        parser.error("peaks are measured in a memory cgroup, and this user cannot make one")
    with tempfile.TemporaryDirectory() as name:
        fresh = [
            run(remedies, Path(name), "--late-arguments", steps=2)
            for remedies in ([], ["zero_init", "live_parameters"])  # each acts in its own phase
        ]
        resumed = [
            run(remedies, Path(name), steps=3, start="out/checkpoint-2")
            for remedies in ([], ["pipelined_loading"])
        ]
    rows = [
        ("zero_init", "load", fresh),
        ("live_parameters", "step", fresh),
        ("pipelined_loading", "resume", resumed),
    ]
    print("remedy              phase   without MiB  with MiB")
    savings_bytes = []
    for remedy, phase, runs in rows:
        without, with_it = (each.peak_bytes(phase) for each in runs)
        print(f"{remedy:<20}{phase:<8}{without / MIB:>11,.0f}{with_it / MIB:>10,.0f}")
        savings_bytes.append(without - with_it)
    return 0 if min(savings_bytes) >= LEAST_SAVING_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
