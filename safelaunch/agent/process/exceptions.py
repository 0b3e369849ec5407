"""What the supervisor needs to know of an exception: its text, and its chain of causes."""

from collections.abc import Iterator
from typing import Any

from safelaunch.protocol.debug import suppress

_MOST_CHARACTERS = 600
_MOST_LINKS = 12
# Raised inside an `except` block, such an error is a fault of the code there.
_BUGS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError),
    *(NameError, TypeError, ValueError),
)


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2  # a worker's error comes at the end of its traceback
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"


def text_of(error: BaseException) -> str:
    """With what led to it: torch answers a full disk with a second, obscure error."""
    texts = [str(error)]
    if earlier := error.__cause__ or error.__context__:
        texts.append(f"(after {type(earlier).__name__}: {earlier})")
    return " ".join(map(_shortened, texts))


def _causes(error: BaseException) -> Iterator[object]:
    yield error.__cause__
    if not (error.__suppress_context__ or isinstance(error, _BUGS)):
        yield error.__context__
    yield from error.args  # as urllib and requests wrap theirs
    if isinstance(members := getattr(error, "exceptions", None), tuple):
        yield from members


def _http_status(error: BaseException) -> int | None:
    with suppress(Exception):  # any of these may be a property
        response = getattr(error, "response", None)
        if isinstance(response, dict):  # botocore's
            return int(response["ResponseMetadata"]["HTTPStatusCode"])
        for holder in (response, error):
            for name in ("status_code", "status"):
                status = getattr(holder, name, None)
                if isinstance(status, int) and 400 <= status <= 599:
                    return int(status)
    return None


def _link(error: BaseException) -> dict[str, Any]:
    number = error.errno if isinstance(error, OSError) else None
    text = ""
    with suppress(Exception):
        text = str(error)
    # Of a worker's traceback, the last exception is what tells.
    head, _, rest = text.partition("\n")
    kinds = type(error).__mro__[:-1]
    return {
        "types": [f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in kinds],
        "text": f"{_shortened(head)}\n{rest[-3 * _MOST_CHARACTERS :]}".rstrip(),
        "errno": number if isinstance(number, int) else None,
        "status": _http_status(error),
    }


def chain_of(error: BaseException) -> list[dict[str, Any]]:
    """The fields of `causes.Link` for this exception, and then for those that caused it."""
    found = [error]
    for each in found:
        for cause in _causes(each):
            is_new = all(cause is not known for known in found)
            if is_new and isinstance(cause, Exception) and len(found) < _MOST_LINKS:
                found.append(cause)
    return list(map(_link, found))
