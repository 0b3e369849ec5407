"""Signed, ordered messages between node 0 and another node, and between a node and its store.

Anyone who can reach the store can read and write it. The handshake proves that both ends hold a
secret, and gives them a key that is new each time, so that nothing can be forged or replayed.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from safelaunch.protocol.debug import suppress

SECRET_VARIABLE = "SAFELAUNCH_PEER_SECRET"
SIGNATURE_BYTES = hashlib.sha256().digest_size
_SECRET_BYTES = 32

_NONCE_BYTES = 16


class Meeting(Struct, frozen=True):
    """The first line, to the store process. Each later one is a message to send."""

    host: str
    port: int
    node: int
    nodes: int
    job: str  # the same on this job's nodes, and on no other job's
    secret: str | None
    secret_files: list[str]  # used where no secret is given
    timeout_s: float


class Event(Struct, frozen=True):
    """A line from the store process."""

    kind: Literal["up", "joined", "message", "stranger", "lost", "failed"]
    node: int
    text: str
    time_s: float  # on the monotonic clock, which the processes of a machine share


def sign(key: bytes, *parts: bytes | str | int) -> bytes:
    signer = hmac.new(key, digestmod=hashlib.sha256)
    for part in parts:
        data = part if isinstance(part, bytes) else os.fsencode(str(part))
        signer.update(b"%d:%b" % (len(data), data))
    return signer.digest()


def _provide(path: Path) -> None:
    """Also where a file of ours is no longer private: Kubernetes' fsGroup opens it to a group."""
    if _read(path):
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "w") as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.geteuid() and status.st_nlink == 1:
                os.fchmod(file.fileno(), 0o600)
                file.truncate()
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
        _provide(path)
    return [sign(secret, meeting.job) for secret in map(_read, paths) if secret]


class Store(Protocol):
    def set(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes:
        """Blocks until the key exists."""

    def delete_key(self, key: str) -> bool: ...


def _take(store: Store, key: str) -> bytes:
    value = store.get(key)
    store.delete_key(key)
    return value


class Channel:
    def __init__(self, key: bytes, is_node_0: bool) -> None:
        self._sending_key, self._receiving_key = sign(key, is_node_0), sign(key, not is_node_0)
        self._sent = self._received = 0

    def send(self, store: Store, message: bytes) -> None:
        key, number = self._sending_key, self._sent
        self._sent += 1
        store.set(sign(key, number).hex()[:32], sign(key, number, message) + message)

    def receive(self, store: Store) -> bytes:
        key, number = self._receiving_key, self._received
        value = _take(store, sign(key, number).hex()[:32])
        signature, message = value[:SIGNATURE_BYTES], value[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, sign(key, number, message)):
            raise ValueError("a message was tampered with")
        self._received += 1
        return message


def open_meeting(store: Store, job: str) -> bytes:
    """On node 0. Returns the challenge that each node must sign."""
    challenge = secrets.token_bytes(_NONCE_BYTES)
    store.set(f"{job}/challenge", challenge)
    return challenge


def read_challenge(store: Store, job: str) -> bytes:
    return store.get(f"{job}/challenge")


def admit(
    store: Store, job: str, node: int, challenge: bytes, keys: Sequence[bytes]
) -> Channel | None:
    """On node 0: answer the next caller who claims to be this node. None for a stranger."""
    hello = _take(store, f"{job}/hello/{node}")
    nonce, proofs = hello[:_NONCE_BYTES], hello[_NONCE_BYTES:]
    key = _proven(keys, proofs, "hello", node, challenge, nonce)
    welcome = sign(key, "welcome", node, challenge, nonce) if key else b"no"
    store.set(f"{job}/welcome/{nonce.hex()}", welcome)
    return Channel(sign(key, "channel", node, challenge, nonce), is_node_0=True) if key else None


def join(
    store: Store, job: str, node: int, challenge: bytes, keys: Sequence[bytes]
) -> Channel | None:
    """On any other node. None if whoever answers has none of our secrets."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    proofs = b"".join(sign(key, "hello", node, challenge, nonce) for key in keys)
    store.set(f"{job}/hello/{node}", nonce + proofs)
    welcome = _take(store, f"{job}/welcome/{nonce.hex()}")
    key = _proven(keys, welcome, "welcome", node, challenge, nonce)
    return Channel(sign(key, "channel", node, challenge, nonce), is_node_0=False) if key else None


def _proven(keys: Sequence[bytes], proofs: bytes, *parts: bytes | str | int) -> bytes | None:
    for index in range(2):  # a node has no more secrets than that
        proof = proofs[index * SIGNATURE_BYTES : (index + 1) * SIGNATURE_BYTES]
        for key in keys:
            if hmac.compare_digest(proof, sign(key, *parts)):
                return key
    return None
