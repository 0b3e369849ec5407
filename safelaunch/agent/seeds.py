"""The same initial random state on every attempt of a run.

The seed is random, and differs by run and by process, so an unseeded script is as random as ever.
"""

from collections.abc import Callable
from typing import Any

from safelaunch.agent.hooks import on_import, wrap


def install(seed: int) -> None:
    def seed_numpy(numpy_random: Any) -> None:
        import random

        entropy = random.Random(f"numpy {seed}")
        numpy_random.seed([entropy.getrandbits(32) for _ in range(4)])

        def replayed_bits(_: Callable[[int], int], bits: int) -> int:
            return entropy.getrandbits(bits)

        # This is where an unseeded `default_rng()` gets its entropy.
        wrap(numpy_random.bit_generator, "randbits", replayed_bits)

    on_import("random", lambda random: random.seed(seed))
    on_import("numpy.random", seed_numpy)
    on_import("torch", lambda torch: torch.manual_seed(seed))
