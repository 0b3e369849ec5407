"""The remedy table's rows for DeepSpeed or FSDP."""

from safelaunch.policy.remedy import Remedy

ENGINE_REMEDIES: tuple[Remedy, ...] = ()
