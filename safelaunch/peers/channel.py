"""Signed, ordered messages between node 0 and one other node, through a key-value store.

Anyone who can reach the store can read and write it. The handshake proves that both ends hold a
secret, and gives them a key that is new each time, so that nothing can be forged or replayed.
"""

import hmac
import secrets
from collections.abc import Sequence
from typing import Protocol

from safelaunch.peers.secret import SIGNATURE_BYTES, sign

_NONCE_BYTES = 16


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
