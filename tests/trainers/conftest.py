import os
from pathlib import Path

import pytest

from tests import harness


@pytest.fixture
def python_of():
    def find(name):
        python = harness.ROOT / f".venv-{name}/bin/python"
        if not python.exists():
            pytest.fail(f"{python} is missing: `make trainers` sets it up", pytrace=False)
        return python

    return find


@pytest.fixture
def example():
    """A script in a checkout of one of Hugging Face's repositories."""

    def find(repository, path):
        variable = f"{repository.upper()}_CHECKOUT"
        script = Path(os.environ.get(variable, "")).expanduser().absolute() / "examples" / path
        if not script.is_file():
            pytest.fail(
                f"needs examples/{path} from huggingface/{repository}: "
                f"clone that, and run `make trainers {variable}=FOLDER`",
                pytrace=False,
            )
        return script

    return find
