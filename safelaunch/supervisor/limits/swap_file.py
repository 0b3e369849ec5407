"""The swap that `--swap-file` asks for."""

import shlex
from collections.abc import Callable
from pathlib import Path

from safelaunch.host import swap_file
from safelaunch.host.swap_file import SwapFile
from safelaunch.settings import Settings
from safelaunch.supervisor.limits.swap_hints import supply_here


def check_swap_file(settings: Settings) -> Path | None:
    """Where `--swap-file` goes. Raises UsageError if it cannot be made, or would be of no use."""
    if (named := settings.swap_file) is None:
        return None
    if settings.swap == "off":
        raise swap_file.refusal(named, "--swap is off")
    path = swap_file.check_place(named, settings.swap if isinstance(settings.swap, int) else None)
    if (supply := supply_here()).allowed_bytes == 0:
        raise swap_file.refusal(named, f"{supply.limit_file} allows this job no swap")
    return path


class OwnSwap:
    def __init__(self, path: Path, size_bytes: int, say: Callable[[str], None]) -> None:
        self._path, self._say = path, say
        try:
            self._file: SwapFile | None = SwapFile(path, size_bytes)
        except OSError as error:
            raise swap_file.refusal(path, str(error.strerror)) from error

    @property
    def size_bytes(self) -> int:
        return self._file.size_bytes if self._file else 0

    def growth_bytes(self) -> int:
        return swap_file.unasked_room_bytes(self._path.parent, self.size_bytes) if self._file else 0

    def grow_by(self, more_bytes: int) -> None:
        """Between attempts only: the kernel cannot resize a file that is in use."""
        if not (more_bytes := min(more_bytes, self.growth_bytes())):
            return
        size_bytes = self.size_bytes + more_bytes
        if self.remove():
            try:
                self._file = SwapFile(self._path, size_bytes)
            except OSError as error:
                self._say(f"going on without the swap file {self._path}: {error.strerror}")

    def remove(self) -> bool:
        file, self._file = self._file, None
        try:
            if file:
                file.remove()
        except OSError as error:
            word = shlex.quote(str(self._path))
            self._say(
                f"could not remove the swap file: {error.strerror}\n"
                f"remove it with: swapoff {word} && rm {word}"
            )
            return False
        return True
