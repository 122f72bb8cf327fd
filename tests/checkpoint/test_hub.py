"""Failures of a download get one true line, and a Hub model is read like a folder."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError, XetDownloadError
from huggingface_hub.utils import httpx

import moequant
from moequant import MoequantError
from tests.tiny import edit_config, edit_tensors, read_tensors


def failing(error):
    def download(*_, **__):
        raise error

    return download


@pytest.fixture
def snapshot(source, tmp_path, monkeypatch):
    """The folder that the Hub gives for any name. Nothing of it is in the cache beforehand."""
    folder = shutil.copytree(source("granitemoe"), tmp_path / "models--a--b" / "snapshots" / "0123")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, filename: folder / filename)

    def download(*_, **__):
        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, name: str(folder / name))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return folder


@pytest.mark.parametrize("step", ["hf_hub_download", "snapshot_download"])
@pytest.mark.parametrize(
    "error",
    [
        httpx.ProxyError("403 Forbidden"),
        httpx.RemoteProtocolError("peer closed connection"),
        httpx.ReadTimeout(""),
        XetDownloadError("CAS service error"),
        OSError(28, "No space left on device"),
        LocalEntryNotFoundError("Cannot reach the Hub"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_failed_download_is_not_called_a_missing_model(snapshot, tmp_path, monkeypatch, step, error):
    monkeypatch.setattr(huggingface_hub, step, failing(error))
    with pytest.raises(MoequantError, match=rf"^a/b .* downloading it from the Hub failed \({type(error).__name__}"):
        moequant.quantize("a/b", tmp_path / "out", recipe="rtn")


class OneFileHub(BaseHTTPRequestHandler):
    BODY = b'{"model_type": "mixtral"}'

    def do_HEAD(self):
        self.send_response(200)
        for key, value in {"Content-Length": len(self.BODY), "ETag": '"1"', "X-Repo-Commit": "0" * 40}.items():
            self.send_header(key, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.BODY)


def test_a_timeout_that_means_never(tmp_path):
    with HTTPServer(("127.0.0.1", 0), OneFileHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://localhost:{server.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "*"}
        settings |= dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "2000000000")
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | settings
        program = "from moequant.checkpoint.hub import fetch_config; print(fetch_config('a/b')['model_type'])"
        run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert run.stdout == "mixtral\n", run.stderr


def test_a_repository_without_a_config(snapshot, monkeypatch):
    absent = RemoteEntryNotFoundError("404", response=SimpleNamespace(headers={}, request=None))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", failing(absent))
    with pytest.raises(MoequantError, match=r"a/b has no config\.json"):
        moequant.inspect("a/b")


def test_an_adapter_whose_pickled_weights_are_not_downloaded(snapshot, tmp_path):
    (snapshot / "adapter_config.json").write_text("{}")
    with pytest.raises(MoequantError, match="merge it first"):
        moequant.quantize("a/b", tmp_path / "out", recipe="rtn")


def test_downloaded_weights_correct_the_config(snapshot, tmp_path):
    edit_tensors(snapshot, lambda tensors: tensors.update({"lm_head.weight": -tensors["model.embed_tokens.weight"]}))
    written = read_tensors(moequant.quantize("a/b", tmp_path / "out", recipe="rtn").path)
    assert written["lm_head.weight"].equal(-written["model.embed_tokens.weight"])


def test_a_model_that_cannot_work_is_refused_before_its_weights_are_fetched(snapshot, tmp_path, monkeypatch):
    edit_config(snapshot, lambda config: config.update(num_attention_heads=4, num_key_value_heads=3))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("weights were fetched"))
    with pytest.raises(MoequantError, match="in a trial run, layer 0 fails"):
        moequant.quantize("a/b", tmp_path / "out")
