"""DeepSpeed and FSDP: set-up, saves and resumes without their spikes in host RAM."""


def install() -> None:
    pass
