"""`export --push`, against a local server that speaks the hub's protocol."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from tiny import CHATML, save_tiny_model, tiny_tokenizer

import tunefork
from tunefork._export import merging

NAME = "acme/tuned"


class Handler(BaseHTTPRequestHandler):
    """Weights go through Git LFS, and other files in the commit itself."""

    def do_POST(self):
        hub, body = self.server.hub, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        address = f"http://127.0.0.1:{self.server.server_port}"
        if self.path.startswith("/store/"):
            if not hub.breaks:
                hub.blobs[self.path.removeprefix("/store/")] = body
                self.answer({})
        elif self.headers["Authorization"] != "Bearer good":
            self.answer({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            is_new, asked = hub.is_private is None, json.loads(body)
            if is_new:
                hub.is_private = asked.get("private", asked.get("visibility") == "private")
            self.answer({"url": f"{address}/{NAME}"}, 200 if is_new else 409)
        elif "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if path.endswith((".safetensors", ".gguf")) else "regular" for path in paths]
            self.answer(
                {
                    "files": [
                        {"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)
                    ]
                }
            )
        elif self.path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            self.answer(
                {
                    "objects": [
                        each | {"actions": {"upload": {"href": f"{address}/store/{each['oid']}"}}} for each in objects
                    ]
                }
            )
        elif "/commit/" in self.path:
            for kind, value in (json.loads(line).values() for line in body.splitlines()):
                if kind == "deletedFile":
                    del hub.files[value["path"]]
                elif kind != "header":
                    hub.files[value["path"]] = (
                        hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                    )
            self.answer({"commitUrl": f"{address}/{NAME}/commit/{'a' * 40}", "commitOid": "a" * 40})
        else:
            self.answer(
                {"id": NAME, "private": hub.is_private, "siblings": [{"rfilename": name} for name in hub.files]}
            )

    do_GET = do_PUT = do_POST

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(is_private=None, files={}, blobs={}, breaks=False)
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
    monkeypatch.setenv("HF_TOKEN", "good")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


@pytest.fixture
def push(tuned, tmp_path):
    return lambda **options: tunefork.export(tuned, out=tmp_path / "out", push=NAME, device="cpu", **options)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [("transformers", "model.safetensors"), ("adapter", "adapter_model.safetensors"), ("gguf", "model.gguf")],
)
def test_the_export_is_uploaded_privately_with_no_path_or_record(hub, push, tmp_path, kind, weights):
    assert push(format=kind)["pushed"].endswith(NAME)
    assert (hub.is_private, hub.files[weights]) == (True, (tmp_path / "out" / weights).read_bytes())
    assert hub.files.keys() == {path.name for path in (tmp_path / "out").glob("[!.]*")}
    secrets = str(tmp_path.parent).encode(), b"What is 1?"
    assert [name for name, content in hub.files.items() if any(each in content for each in secrets)] == []


@pytest.mark.parametrize(("first", "second"), [("adapter", "transformers"), ("gguf", "adapter")])
@pytest.mark.slow
def test_a_second_push_leaves_one_whole_export(hub, push, tmp_path, first, second):
    push(format=first)
    push(format=second, overwrite=True)
    assert hub.files.keys() == {path.name for path in (tmp_path / "out").glob("[!.]*")}


@pytest.mark.slow
def test_named_chat_templates_are_uploaded(hub, sft, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    tiny_tokenizer({"default": CHATML, "rag": "Documents" + CHATML}).save_pretrained(base)
    tunefork.export(sft(model=base, steps=1, plain=True), out=tmp_path / "out", push=NAME, device="cpu")
    assert hub.files["additional_chat_templates/rag.jinja"].decode() == "Documents" + CHATML


@pytest.mark.slow
def test_a_public_repository_needs_the_flag_and_loses_only_its_old_weights(hub, push):
    hub.is_private, hub.files = False, dict.fromkeys(["model.safetensors.index.json", "notes.txt"], b"")
    with pytest.raises(tunefork.RefusedError, match="exists and is public"):
        push()
    push(public=True, overwrite=True)
    assert [name in hub.files for name in ("model.safetensors.index.json", "notes.txt")] == [False, True]


def test_a_refused_token_or_a_broken_upload_leaves_the_export_and_no_file_on_the_hub(hub, push, tmp_path, monkeypatch):
    hub.breaks = True
    with pytest.raises(tunefork.RunFailedError, match=r"upload to acme/tuned failed.*whole in"):
        push()
    monkeypatch.setenv("HF_TOKEN", "bad")
    with pytest.raises(tunefork.RefusedError, match="hf auth login"):
        push(overwrite=True)
    assert (hub.files, (tmp_path / "out" / "model.safetensors").exists()) == ({}, True)


def test_nothing_is_uploaded_that_failed_its_check(hub, push, monkeypatch):
    monkeypatch.setattr(merging, "merged_as", lambda dtype, model, *_: model.unload())
    with pytest.raises(tunefork.RunFailedError, match="differ from the trained"):
        push()
    assert hub.is_private is None
