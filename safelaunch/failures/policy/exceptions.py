"""Whether an exception may pass by itself, and whether the user has asked to have it retried.

Types and numbers decide. Text counts only where they were lost: torch makes a loader worker's
exception anew from its traceback, and native code has one type for all of its errors.
"""

import errno
import re
from collections.abc import Sequence

from safelaunch.causes import RETRY_ON_ANY, Link

_NETWORK, _IO, _DESCRIPTORS = "a network error", "an I/O error", "a lack of file descriptors"
_DEAD_WORKER = "a loader worker's death"
_NAMES_BY_KIND = {
    _NETWORK: "ECONNABORTED ECONNREFUSED ECONNRESET EHOSTDOWN EHOSTUNREACH ENETDOWN ENETRESET "
    "ENETUNREACH ETIMEDOUT",
    # Lustre evicts a client with ESHUTDOWN, and a FUSE mount whose server is gone has ENOTCONN.
    _IO: "EIO ESTALE EREMOTEIO ESHUTDOWN ENOTCONN ECOMM",
    _DESCRIPTORS: "EMFILE ENFILE",
}
_KINDS_BY_NUMBER = {
    getattr(errno, name): kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()
}
# By top-level package and class. Their subclasses count too.
_NETWORK_TYPES = frozenset(
    (
        *("builtins.ConnectionError", "builtins.TimeoutError", "socket.gaierror"),
        *("http.IncompleteRead", "urllib.ContentTooShortError", "ssl.SSLEOFError"),
        *("requests.ConnectionError", "requests.Timeout", "requests.ChunkedEncodingError"),
        *("urllib3.ProtocolError", "urllib3.TimeoutError"),
        *("httpx.NetworkError", "httpx.TimeoutException", "httpx.RemoteProtocolError"),
        *("httpx2.NetworkError", "httpx2.TimeoutException", "httpx2.RemoteProtocolError"),
        *("aiohttp.ClientConnectionError", "aiohttp.ClientPayloadError"),
        *("botocore.ConnectionError", "botocore.HTTPClientError", "fsspec.FSTimeoutError"),
    )
)
# These come wrapped in a network error, or are one by their base class.
_LASTING_TYPES = frozenset(("ssl.SSLCertVerificationError", "huggingface_hub.OfflineModeIsEnabled"))
_IN_WORKER = r"Caught \w+ in (DataLoader worker process|pin memory thread)"
_LAST_IN_TRACEBACK = re.compile(r".*^  File [^\n]*\n(?: [^\n]*\n)*([\w.]+):? ?(.*)", re.S | re.M)
_NUMBER_IN_TEXT = re.compile(r"\[[Ee]rrno (\d+)\]|\(os error (\d+)\)")
_STATUS_IN_TEXT = re.compile(
    r"^HTTP Error (\d{3}):|^(\d{3}) (?:Client|Server) Error|^(?:Client|Server) error '(\d{3}) "
    r"|^(\d{3}), message="
)
_NATIVE_TYPES = ("builtins.OSError", "builtins.RuntimeError")
_NATIVE_TEXTS = {
    _DESCRIPTORS: r"Too many open files|received 0 items of ancdata",
    _IO: r"Stale file handle|Input/output error",
    _DEAD_WORKER: r"DataLoader worker .* (killed by signal|exited unexpectedly)",
}


def _kind_of_status(status: int) -> str | None:
    return f"HTTP status {status}" if status in (408, 429) or 500 <= status <= 599 else None


def _number_in(pattern: re.Pattern[str], text: str) -> int | None:
    return int(next(filter(None, match.groups()))) if (match := pattern.search(text)) else None


def _with_lost_facts(link: Link) -> Link:
    types, text = link.types, link.text
    has_lost_them = types[0] in _NATIVE_TYPES or not types[0].startswith("builtins.")
    if re.match(_IN_WORKER, text) and (last := _LAST_IN_TRACEBACK.match(text)):
        package, _, name = last[1].rpartition(".")
        types, text = (*types, f"{package.partition('.')[0] or 'builtins'}.{name}"), last[2]
        has_lost_them = bool(package) or types[-1] in _NATIVE_TYPES or "builtins.OSError" in types
    if not has_lost_them:
        return link
    number = link.errno or _number_in(_NUMBER_IN_TEXT, text)
    return Link(types, text, number, link.status or _number_in(_STATUS_IN_TEXT, text))


def _kind_of(link: Link) -> str | None:
    if link.errno in _KINDS_BY_NUMBER and "ssl.SSLError" not in link.types:  # OpenSSL's own numbers
        return _KINDS_BY_NUMBER[link.errno]
    if "builtins.BrokenPipeError" in link.types:  # by itself, most often a reader like `head`
        return None
    if _NETWORK_TYPES.intersection(link.types):
        return _NETWORK
    if "builtins.RuntimeError" not in link.types:
        return None
    return next(
        (kind for kind, pattern in _NATIVE_TEXTS.items() if re.search(pattern, link.text)), None
    )


def transient_kind(chain: Sequence[Link]) -> str | None:
    """In words, if the same attempt may succeed later."""
    links = list(map(_with_lost_facts, chain))
    if any(_LASTING_TYPES.intersection(each.types) for each in links):
        return None
    if status := next(filter(None, (each.status for each in links)), None):
        return _kind_of_status(status)
    return next(filter(None, map(_kind_of, links)), None)


def is_named_by(pattern: str | None, chain: Sequence[Link]) -> bool:
    """`pattern` is the value of `--retry-on`."""
    if pattern in (None, RETRY_ON_ANY):
        return pattern == RETRY_ON_ANY
    lines = (f"{name.partition('.')[2]}: {link.text}" for link in chain for name in link.types)
    dotted = (name for link in chain for name in link.types)
    return any(re.search(str(pattern), each) for each in (*lines, *dotted))
