"""Models on the hub, against a local server that can fail."""

import hashlib
import json
import shutil
import subprocess
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import warm
from huggingface_hub import constants
from huggingface_hub.utils import _http
from oracles import column, stopping_after
from safetensors.torch import load_file
from tiny import CHATML, save_tiny_model, tiny_tokenizer

import tunefork
from tunefork._config import ModelSettings
from tunefork._core.terminal import stderr
from tunefork._models.source import open_model_source

NAME, OLD, NEW = "acme/tiny", "a" * 40, "b" * 40
CPU = {"device": "cpu", "precision": "fp32"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        revision, _, filename = self.path.partition("/resolve/")[2].partition("/")
        hub.asked.append(filename)
        faults = hub.faults.get(filename) or hub.faults.get("*") or [None]
        fault, commit = faults.pop(0) if len(faults) > 1 else faults[0], hub.branches.get(revision, revision)
        if fault == "cut":
            return
        if fault:
            self.answer(fault, {"X-Error-Code": "GatedRepo"} if fault == 403 else {})
        elif not self.path.startswith(f"/{NAME}/"):
            self.answer(404, {"X-Error-Code": "EntryNotFound" if "/tree/" in self.path else "RepoNotFound"})
        elif commit not in hub.commits:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not (path := hub.commits[commit] / filename).is_file():
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            body = path.read_bytes()
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """`faults` has, by file, the statuses to answer with in turn; the last one stays."""
    old = shutil.copytree(llama, tmp_path / "old")
    (old / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    commits = {OLD: old, NEW: save_tiny_model(tmp_path / "new", num_hidden_layers=1)}
    server.hub = SimpleNamespace(commits=commits, branches={"main": OLD, "next": NEW}, faults={}, asked=[])
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    for name, value in {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


def opened(name=NAME, **settings):
    return open_model_source(ModelSettings(model=name, **settings))


@pytest.mark.parametrize("fault", [429, 503, "cut"])
@pytest.mark.parametrize("filename", ["generation_config.json", "chat_template.jinja", "config.json"])
def test_a_hub_error_is_retried_and_never_read_as_an_absent_file(hub, filename, fault):
    hub.faults[filename] = [fault]
    with pytest.raises(tunefork.RefusedError, match=rf"Cannot fetch {filename}.*({fault}|connection)"):
        opened()
    hub.faults[filename] = [fault, fault, None]
    source = opened()
    assert (source.stop_ids, source.tokenizer.chat_template) == ({0, 2}, CHATML)


def test_only_a_404_means_that_a_file_is_absent(hub):
    (hub.commits[OLD] / "generation_config.json").unlink()
    assert opened().stop_ids == {2}
    with pytest.raises(tunefork.RefusedError, match="Check the name"):
        opened("acme/other")
    with pytest.raises(tunefork.RefusedError, match="no branch, tag or commit 'v9'"):
        opened(revision="v9")


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("filename", ["*", "generation_config.json"])
def test_a_model_that_needs_a_login_says_how(hub, filename, status):
    hub.faults[filename] = [status]
    with pytest.raises(tunefork.RefusedError, match=rf"answers {status}.*hf auth login"):
        opened()


@pytest.mark.parametrize("trouble", ["offline", "cut", 503])
def test_a_cached_model_serves_without_the_hub(hub, monkeypatch, trouble):
    expected = tunefork.chat(NAME, "Why?", max_new_tokens=4, **CPU)
    hub.faults["*"], hub.asked = [trouble], []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    assert (tunefork.chat(NAME, "Why?", max_new_tokens=4, **CPU), opened().stop_ids) == (expected, {0, 2})
    if trouble == "offline":
        with pytest.raises(tunefork.RefusedError, match="HF_HUB_OFFLINE"):
            opened(revision="next")
        assert hub.asked == []


@pytest.mark.exhaustive
def test_a_run_keeps_to_the_commit_that_it_began_with(hub, sft, tmp_path):
    unbroken = sft(model=hub.commits[OLD], steps=2)
    with stopping_after(1):
        sft(model=NAME, steps=2, out=tmp_path / "run")
    hub.branches["main"] = NEW
    assert (opened().commit, opened(revision=OLD).config.num_hidden_layers) == (NEW, 2)
    run = tunefork.resume(tmp_path / "run")
    assert column(run, "loss") == column(unbroken, "loss")
    adapter = json.loads((run.model_path / "adapter_config.json").read_text())
    assert run.info["model"]["commit"] == run.config["revision"] == adapter["revision"] == OLD
    assert tunefork.eval(run, data=run.config["data"], **CPU)["base"]["name"] == NAME
    assert tunefork.export(run, out=tmp_path / "export", device="cpu")["gap"] < 1e-4
    (command,) = tunefork.export(run, out=tmp_path / "adapter", format="adapter", device="cpu")["serve"]
    assert command.startswith(f"vllm serve {NAME} --revision {OLD} ")


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_an_export_keeps_its_bases_files_and_names_one_set_of_stop_tokens(sft, tmp_path, adapter):
    base = save_tiny_model(tmp_path / "base", eos_token_id=0)
    tiny_tokenizer().save_pretrained(base)
    for name in ("tokenizer.model", "LICENSE"):
        (base / name).write_bytes(b"\x00kept")
    run = sft(model=base, adapter=adapter, steps=1)
    for _ in range(2):
        out = Path(tunefork.export(run, out=tmp_path / "out", device="cpu", overwrite=True)["out"])
    assert [(out / name).read_bytes() for name in ("tokenizer.model", "LICENSE")] == [b"\x00kept"] * 2
    stops = [json.loads((out / name).read_text())["eos_token_id"] for name in ("config.json", "generation_config.json")]
    assert stops == [[0, 2]] * 2


def test_saving_an_adapter_asks_the_hub_nothing(hub, sft, monkeypatch):
    opened().weight_files()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run = sft(model=NAME, steps=1)
    assert all("lora_" in name for name in load_file(run.model_path / "adapter_model.safetensors"))


def test_a_terminal_is_left_without_transformers_bar(llama, monkeypatch, capsys):
    monkeypatch.setattr(type(stderr), "is_terminal", True)
    tunefork.chat(llama, "Why?", max_new_tokens=1, **CPU)
    assert "Loading weights" not in capsys.readouterr().err


def test_a_run_that_quantises_nothing_never_imports_bitsandbytes(llama, records, tmp_path):
    script = f"""
import sys, tunefork
for name in [name for name in sys.modules if name.startswith("bitsandbytes")]:
    del sys.modules[name]
run = tunefork.sft(model={str(llama)!r}, data={str(records)!r}, out={str(tmp_path / "run")!r}, steps=1, adapter="dora")
tunefork.export(run, out={str(tmp_path / "export")!r})
print("bitsandbytes" in sys.modules)
"""
    done = subprocess.run([warm.python(), "-c", script], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr


def test_a_tokenizers_repository_needs_no_model_config(hub, llama):
    for name in ("config.json", "model.safetensors", "generation_config.json"):
        (hub.commits[OLD] / name).unlink()
    (hub.commits[OLD] / "chat_template.jinja").write_text("From the hub" + CHATML)
    assert opened(str(llama), tokenizer=NAME).tokenizer.chat_template == "From the hub" + CHATML
