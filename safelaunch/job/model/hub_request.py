"""Run as a script, with a model's name, a revision and seconds to wait: prints the Hub's answer.

In a process of its own, it can be cut off even inside a name lookup, and `huggingface_hub` and TLS
stay out of the supervisor's memory. The JSON that it prints is `hub._Answer`.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from http import HTTPStatus
from typing import Any

MAX_CONFIG_CHARACTERS = 4 << 20


def _reason(error: BaseException) -> str:
    """In few words, and not the error's own, which could quote the token."""
    if status := getattr(getattr(error, "response", None), "status_code", None):
        phrases = {known.value: known.phrase for known in HTTPStatus}
        return f"HTTP Error {status}: {phrases.get(status, 'unknown')}"
    if isinstance(error, json.JSONDecodeError | KeyError | TypeError):
        return "none is listed"
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    return f"{type(error).__name__}: check HF_ENDPOINT and the token"


def _ask(name: str, revision: str, timeout_seconds: float) -> dict[str, Any]:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:  # the rest takes ten times as long to import
        return {"is_offline": True}

    from huggingface_hub import hf_hub_url, model_info
    from huggingface_hub.utils import build_hf_headers, get_session

    def config_text() -> str:
        # `hf_hub_download` would leave a snapshot without weights in the user's cache.
        url = hf_hub_url(name, "config.json", revision=revision)
        response = get_session().get(url, headers=build_hf_headers())
        return str(response.text[:MAX_CONFIG_CHARACTERS]) if response.status_code == 200 else ""

    pool = ThreadPoolExecutor()
    info = pool.submit(model_info, name, revision=None if revision == "main" else revision)
    config = pool.submit(config_text)
    if wait((info, config), timeout_seconds).not_done:
        return {"timed_out": True}
    answer: dict[str, Any] = {"config_text": "" if config.exception() else config.result()}
    if error := info.exception():
        answer["error"] = _reason(error)
    elif listed := info.result().safetensors:
        answer["safetensors"] = {"total": listed.total, "parameters": listed.parameters}
    return answer


if __name__ == "__main__":
    print(json.dumps(_ask(sys.argv[1], sys.argv[2], float(sys.argv[3]))), flush=True)
    os._exit(0)  # without waiting for a request that hangs
