"""Whether a finished `train()` call's state is worth a checkpoint of our own."""

from safelaunch.policy.budget import Budget

# The script's own final save, or a merged model, must still find room on the disk.
_DISK_NEEDED_PER_STATE = 3


def is_memory_tight(peak_bytes: int, budget: Budget, ran_out_before: bool) -> bool:
    """A merge or a final save can hold a second copy of everything."""
    return ran_out_before or 2 * peak_bytes > budget.bytes


def can_save_end_state(
    *, has_checkpoint: bool, died_saving_it: bool, state_bytes: int, free_disk_bytes: int
) -> bool:
    has_room = free_disk_bytes >= _DISK_NEEDED_PER_STATE * state_bytes
    return has_room and not has_checkpoint and not died_saving_it
