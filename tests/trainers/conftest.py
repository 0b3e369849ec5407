import os
from pathlib import Path

import pytest

from tests import harness

REPOSITORIES = {"lightning": "Lightning-AI/pytorch-lightning", "nanogpt": "karpathy/nanoGPT"}


@pytest.fixture
def python_of():
    def find(name):
        python = harness.ROOT / f".venv-{name}/bin/python"
        if not python.exists():
            pytest.fail(f"{python} is missing: `make trainers` sets it up", pytrace=False)
        return python

    return find


@pytest.fixture
def checkout():
    """A file in a checkout of someone else's repository."""

    def find(name, path):
        variable = f"{name.upper()}_CHECKOUT"
        script = Path(os.environ.get(variable, "")).expanduser().absolute() / path
        if not script.is_file():
            pytest.fail(
                f"needs {path} from {REPOSITORIES.get(name, f'huggingface/{name}')}: "
                f"clone that, and run `make trainers {variable}=FOLDER`",
                pytrace=False,
            )
        return script

    return find


@pytest.fixture
def example(checkout):
    return lambda name, path: checkout(name, f"examples/{path}")
