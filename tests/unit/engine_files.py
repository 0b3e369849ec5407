"""Checkpoint files of a real engine's size that take no disk space."""

import io
import os
import zipfile
from unittest import mock

from safelaunch.sizes import GIB


def write_sparse(path, size_bytes):
    """A torch file with a hole for its tensor."""

    class Holes(io.FileIO):
        def write(self, data):
            if len(data) < GIB:
                return super().write(data)
            self.seek(len(data), os.SEEK_CUR)
            return len(data)

    with (
        Holes(path, "w") as file,
        zipfile.ZipFile(file, "w") as archive,
        archive.open("archive/data/0", "w", force_zip64=True) as member,
        mock.patch("zipfile.crc32", lambda *_: 0),
    ):
        for _ in range(size_bytes // GIB):
            member.write(bytes(GIB))
