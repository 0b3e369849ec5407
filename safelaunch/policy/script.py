"""What we know of a script, and how to hand a checkpoint to a hand-written loop."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ScriptHints:
    digest: str = ""
    config_digest: str = ""  # of the config files that the command or the script names
    variables: frozenset[str] = frozenset()  # environment variables that it may read
    resume_flag: str | None = None
    resume_flag_takes_path: bool = True
    resumes_itself: bool = False  # it calls load_state, or reads SAFELAUNCH_CHECKPOINT
    saves_state: bool = False
    trains_repeatedly: bool = False

    @property
    def loop_can_resume(self) -> bool:
        return self.resumes_itself or self.resume_flag is not None


def with_resume_flag(script_args: Sequence[str], hints: ScriptHints, checkpoint: str) -> list[str]:
    """The script's arguments, with the checkpoint in place of any that the user named."""
    flag = hints.resume_flag
    words = list(script_args)
    if flag is None:
        return words
    end = words.index("--") if "--" in words else len(words)
    if not hints.resume_flag_takes_path:
        return words if flag in words[:end] else [*words[:end], flag, *words[end:]]
    kept = []
    remaining = words[:end]
    while remaining:
        word = remaining.pop(0)
        if word.partition("=")[0] != flag.rstrip("="):
            kept.append(word)
        elif "=" not in word and remaining and not remaining[0].startswith("--"):
            remaining.pop(0)
    # A name that ends in "=" is joined to its value, as Hydra wants it.
    added = [flag + checkpoint] if flag.endswith("=") else [flag, checkpoint]
    return [*kept, *added, *words[end:]]
