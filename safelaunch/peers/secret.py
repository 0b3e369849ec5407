"""What tells a job's own nodes from anyone else who can reach the store's port."""

import hashlib
import hmac
import os
import secrets
from contextlib import suppress
from pathlib import Path

from safelaunch.peers.wire import Meeting

SECRET_VARIABLE = "SAFELAUNCH_PEER_SECRET"
SIGNATURE_BYTES = hashlib.sha256().digest_size
_SECRET_BYTES = 32


def sign(key: bytes, *parts: bytes | str | int) -> bytes:
    signer = hmac.new(key, digestmod=hashlib.sha256)
    for part in parts:
        data = part if isinstance(part, bytes) else os.fsencode(str(part))
        signer.update(b"%d:%b" % (len(data), data))
    return signer.digest()


def _create(path: Path) -> None:
    with suppress(OSError):  # most often, it is there already
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_hex(_SECRET_BYTES))


def _read(path: Path) -> bytes | None:
    """None for a file that someone else could have read or planted."""
    with suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
        if is_private and len(secret := file.read(4096).strip()) >= _SECRET_BYTES:
            return secret
    return None


def job_keys(meeting: Meeting) -> list[bytes]:
    """Two nodes trust each other if they have any one of these in common."""
    if meeting.secret:
        return [sign(os.fsencode(meeting.secret), meeting.job)]
    paths = list(map(Path, meeting.secret_files))
    for path in paths if meeting.node == 0 else ():
        _create(path)
    return [sign(secret, meeting.job) for secret in map(_read, paths) if secret]
