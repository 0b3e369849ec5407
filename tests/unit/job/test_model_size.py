"""Sizing a model from its files, the Hub's cache and the Hub."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from safelaunch.errors import UsageError
from safelaunch.job.model import hub
from safelaunch.job.model.weights import read_header, read_pickled
from safelaunch.plan.policy.amounts import trainable_parameters
from tests.jobs.plan_models import (
    LLAMA_2_7B,
    LLAMA_3_8B,
    llama_config,
    write_llama,
    write_safetensors,
)
from tests.jobs.plan_reading import job_in, write

PARAMETERS = 6_738_415_616  # of Llama-2-7B, as its model card has it
CONFIG = json.dumps(llama_config(LLAMA_2_7B))


def read(folder, name="model", arguments="", **options):
    return job_in(folder, f"train.py --model_name_or_path {name} {arguments}", **options)


@pytest.mark.parametrize("shards", [1, 3])
def test_headers_give_the_exact_count_and_second_copies_are_ignored(tmp_path, shards):
    write_llama(tmp_path / "model", LLAMA_2_7B, "F16", shards)
    write_safetensors(tmp_path / "model" / "consolidated.safetensors", {"w": ("F32", [10**9])})
    model = read(tmp_path).model
    assert (model.parameters, model.stored_dtype, model.exact) == (PARAMETERS, "float16", True)


def test_a_config_alone_comes_close(tmp_path):
    write(tmp_path, {"model/config.json": CONFIG})
    model = read(tmp_path).model
    assert model.parameters == pytest.approx(PARAMETERS, rel=1e-4) and not model.exact


def test_an_index_stands_in_for_shards_that_are_not_here_yet(tmp_path):
    index = {"metadata": {"total_size": 14 * 10**9}, "weight_map": {"a": "absent.bin"}}
    write(
        tmp_path / "model",
        {"config.json": CONFIG, "pytorch_model.bin.index.json": json.dumps(index)},
    )
    assert read(tmp_path).model.parameters == 7 * 10**9


@pytest.mark.parametrize(
    ("quantization", "tensors"),
    [
        (
            {"quant_method": "gptq", "bits": 4},
            {
                "p.qweight": ("I32", [64, 256]),
                "p.qzeros": ("I32", [4, 32]),
                "p.scales": ("F16", [4, 256]),
            },
        ),
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True},
            {"p.weight": ("U8", [65536, 1]), "p.weight.absmax": ("U8", [2048])},
        ),
        (
            {"quant_method": "fp8"},
            {"p.weight": ("F8_E4M3", [256, 512]), "p.weight_scale_inv": ("F32", [2, 4])},
        ),
    ],
    ids=["gptq", "nf4", "fp8"],
)
def test_packed_weights_are_unpacked(tmp_path, quantization, tensors):
    write(tmp_path, {"model/config.json": json.dumps({"quantization_config": quantization})})
    write_safetensors(tmp_path / "model" / "model.safetensors", tensors)
    assert read(tmp_path).model.parameters == 256 * 512


def test_an_adapter_leads_to_its_base_model(tmp_path):
    write_llama(tmp_path / "base", LLAMA_2_7B)
    write(tmp_path, {"model/adapter_config.json": '{"base_model_name_or_path": "base"}'})
    assert read(tmp_path).model.parameters == PARAMETERS


def test_a_pipeline_is_the_sum_of_its_models(tmp_path):
    folder = tmp_path / "model"
    write(folder, {"model_index.json": "{}", "unet/config.json": "{}", "text/config.json": "{}"})
    write_safetensors(folder / "unet/diffusion_pytorch_model.safetensors", {"w": ("F32", [700])})
    write_safetensors(folder / "text/model.safetensors", {"w": ("F32", [30])})
    assert read(tmp_path).model.parameters == 730


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--lora_r 8", 3_407_872),
        ("--lora_r 16 --lora_target_modules all-linear", 41_943_040),
        ("--lora_r 8 --lora_target_modules '.*\\.(q_proj|v_proj)$'", 3_407_872),
        ("--lora_r 8 --lora_modules_to_save embed_tokens,lm_head", 3_407_872 + 2 * 128256 * 4096),
    ],
)
def test_trainable_parameters_of_lora(tmp_path, arguments, expected):
    write_llama(tmp_path / "model", LLAMA_3_8B)
    job = read(tmp_path, arguments=arguments)
    assert trainable_parameters(job, job.model) == expected


def test_params_overrides_what_we_find(tmp_path):
    write_llama(tmp_path / "model", LLAMA_2_7B)
    model = read(tmp_path, parameters=70 * 10**9).model
    assert (model.parameters, model.source, model.tensors) == (70 * 10**9, "--params", ())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "cut short"),
        ((99).to_bytes(8, "little") + b"{", "cut short"),
        ((2**40).to_bytes(8, "little"), "limit of 16 MiB"),
        ((2).to_bytes(8, "little") + b"[]", "not a safetensors header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_weights_are_named_and_the_config_takes_over(tmp_path, data, cause):
    write(tmp_path, {"model/config.json": CONFIG})
    (tmp_path / "model" / "model.safetensors").write_bytes(data)
    job = read(tmp_path)
    assert job.notes[0].startswith("model/model.safetensors: ") and cause in job.notes[0]
    assert job.model.source == "config.json in model"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 120), st.binary(max_size=4), st.sampled_from([read_header, read_pickled]))
def test_any_damage_is_read_or_refused_by_name(tmp_path, position, junk, reader):
    path = tmp_path / "weights"
    write_safetensors(path, {"a": ("F32", [2, 3])})
    pickle = (
        b"\x80\x02N." * 3 + b"Ua\x01ctorch._utils\n_rebuild\nctorch\nFloatStorage\nQK\0K\2\x85."
    )
    data = path.read_bytes() if reader is read_header else pickle
    path.write_bytes(data[:position] + junk + data[position + len(junk) :])
    try:
        assert all(size >= 0 for tensor in reader(path).values() for size in tensor.shape)
    except UsageError as error:
        assert str(error).startswith(f"{path}: ")


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        if "slow" in self.path:
            self.server.finished.wait()
            return
        body = self.server.pages.get(self.path)
        self.send_response(200 if body else 404)
        self.end_headers()
        self.wfile.write((body or "").encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        sizes = {"parameters": {"F16": 1234, "F32": 1}, "total": 1235}
        metadata = {"id": "org/listed", "safetensors": sizes}
        server.pages = {
            "/api/models/org/listed": json.dumps(metadata),
            "/api/models/org/tagged/revision/v1": json.dumps(metadata),
            "/org/old/resolve/main/config.json": CONFIG,
            "/api/models/org/garbled": "<html>",
        }
        server.requests, server.finished = [], threading.Event()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.environ = {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "made-up"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 60)


def test_the_hubs_metadata_or_else_its_config(tmp_path, mock_hub, patient):
    listed = read(tmp_path, "org/listed", environ=mock_hub.environ).model
    assert (listed.parameters, listed.stored_dtype) == (1235, "float16")
    old = read(tmp_path, "org/old", environ=mock_hub.environ).model
    assert old.parameters == pytest.approx(PARAMETERS, rel=1e-4)
    assert {token for _, token in mock_hub.requests} == {"Bearer made-up"}


@pytest.mark.parametrize(("name", "reason"), [("org/absent", "404"), ("org/garbled", "no size")])
def test_a_hub_that_cannot_say_leaves_the_model_unknown(tmp_path, mock_hub, patient, name, reason):
    job = read(tmp_path, name, environ=mock_hub.environ)
    assert job.model is None and reason in job.guesses[-1]


def test_a_revision_and_a_stored_token_are_used_and_nothing_is_cached(tmp_path, mock_hub, patient):
    write(tmp_path, {".cache/huggingface/token": "stored\n"})
    del mock_hub.environ["HF_TOKEN"]
    job = read(tmp_path, "org/tagged", "--model_revision v1", environ=mock_hub.environ)
    assert job.model.parameters == 1235
    assert [token for _, token in mock_hub.requests] == ["Bearer stored"] * 2
    assert os.listdir(tmp_path / ".cache/huggingface") == ["token"]


def test_a_malformed_token_is_not_quoted(tmp_path, mock_hub, patient):
    job = read(tmp_path, "org/listed", environ=mock_hub.environ | {"HF_TOKEN": "secret\u2026"})
    assert "the token" in job.guesses[-1] and "secret" not in job.guesses[-1]


def test_a_name_lookup_that_hangs_is_given_up_on(tmp_path, mock_hub, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(hub, "IMPORT_SECONDS", 60)
    hang = "import socket, time; socket.getaddrinfo = lambda *_, **__: time.sleep(600)"
    write(tmp_path, {"site/sitecustomize.py": hang})
    environ = mock_hub.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert "did not answer" in read(tmp_path, "org/listed", environ=environ).guesses[-1]


def test_an_import_that_hangs_is_given_up_on(tmp_path, mock_hub, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.25)
    monkeypatch.setattr(hub, "IMPORT_SECONDS", 0.25)
    write(tmp_path, {"site/huggingface_hub.py": "import time; time.sleep(600)"})
    environ = mock_hub.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert "within 0.5 s" in read(tmp_path, "org/listed", environ=environ).guesses[-1]


def test_a_slow_hub_is_given_up_on(tmp_path, mock_hub, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(hub, "IMPORT_SECONDS", 60)
    assert "did not answer" in read(tmp_path, "org/slow", environ=mock_hub.environ).guesses[-1]


def test_the_hub_is_not_asked_when_offline_or_for_a_cached_model(tmp_path, mock_hub, patient):
    offline = read(tmp_path, "org/listed", environ=mock_hub.environ | {"HF_HUB_OFFLINE": "true"})
    assert "offline mode" in offline.guesses[-1]
    repository = tmp_path / ".cache/huggingface/hub/models--org--listed"
    write(repository, {"refs/main": "abc"})
    write_llama(repository / "snapshots" / "abc", LLAMA_2_7B)
    assert read(tmp_path, "org/listed", environ=mock_hub.environ).model.parameters == PARAMETERS
    assert mock_hub.requests == []
