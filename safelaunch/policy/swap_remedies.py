"""The remedy table's rows for swap."""

from safelaunch.policy.remedy import Remedy

SWAP_REMEDIES: tuple[Remedy, ...] = ()
