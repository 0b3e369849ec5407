import os

import pytest

from tests.gpu.support import DEVICE, DEVICE_VARIABLE, IS_GPU


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first_gpu if IS_GPU else "")
    monkeypatch.setenv(DEVICE_VARIABLE, DEVICE)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
