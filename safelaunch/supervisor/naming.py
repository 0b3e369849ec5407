"""How our lines name a path or a save."""

from pathlib import Path

from safelaunch.policy.records import Saved


def shown(path: Path | str) -> str:
    """A path as the user would type it here."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def shown_save(save: Saved, path: str) -> str:
    if save.is_rescue:
        return f"the rescue checkpoint of step {save.step}"
    return "the state in which train() ended" if save.is_private else shown(path)
