"""Run as a program: fetches the URLs given, all at once, and prints their texts as JSON.

In a process of its own, it can be cut off even inside a name lookup, and TLS stays out of the
supervisor's memory.
"""

import json
import os
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

MAX_ANSWER_BYTES = 4 << 20
TIMEOUT_SECONDS = 5  # in case the parent, which allows less, has died


class _TokenForOneHost(urllib.request.BaseHandler):
    """Signs each request to the Hub itself, and no redirect that leads elsewhere."""

    def http_request(self, request: Any) -> Any:
        token = os.environ.get("HF_TOKEN")
        if token and urlsplit(request.full_url)[:2] == urlsplit(sys.argv[1])[:2]:
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        return request

    https_request = http_request


def fetch(url: str) -> dict[str, str]:
    try:
        opener = urllib.request.build_opener(_TokenForOneHost())
        with opener.open(url, timeout=TIMEOUT_SECONDS) as answer:
            return {"text": answer.read(MAX_ANSWER_BYTES).decode(errors="replace")}
    except (OSError, HTTPException) as error:
        return {"error": str(error)}
    except ValueError:  # its text could quote the token
        return {"error": "HF_ENDPOINT or the token is malformed"}


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        json.dump(list(pool.map(fetch, sys.argv[1:])), sys.stdout)
