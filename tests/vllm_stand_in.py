"""A stand-in for a vLLM server. It samples from the weights that it was sent, with transformers and peft alone."""

import json
import threading
from contextlib import suppress
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

# Loading a model changes globals of torch and transformers.
_ONE_AT_A_TIME = threading.Lock()


class StandIn:
    """`fault` sees each route first, and may give a status and a body in its place, or "silence"."""

    def __init__(self, base):
        self.base, self.shift, self.context, self.fault = base, 0, 4096, lambda _: None
        self.prompts, self.reloads, self._port = [], 0, 0
        self.start()

    def start(self):
        self.forget()
        self._http = ThreadingHTTPServer(("127.0.0.1", self._port), _Handler, bind_and_activate=False)
        self._http.stand_in, self._http.request_queue_size = self, 128
        self._http.server_bind()
        self._http.server_activate()
        self._port = self._http.server_port
        self.url = f"http://127.0.0.1:{self._port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def forget(self):
        """What a restart does."""
        self.adapters, self.label, self.is_paused, self._model = {}, "default", False, None
        self.has_loaded = threading.Event()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    @property
    def model(self):
        self._model = self._model or AutoModelForCausalLM.from_pretrained(self.base)
        return self._model

    def models(self, _):
        base = {"id": "base", "root": str(self.base), "max_model_len": self.context}
        return 200, {"data": [base, *({"id": name, "parent": "base"} for name in self.adapters)]}

    def load_lora_adapter(self, body):
        self.adapters[body["lora_name"]] = PeftModel.from_pretrained(deepcopy(self.model), body["lora_path"]).eval()
        self.has_loaded.set()
        return 200, "loaded"

    def unload_lora_adapter(self, body):
        return 200 if self.adapters.pop(body["lora_name"], None) else 404, ""

    def collective_rpc(self, body):
        """As in vLLM, the config stays the base's."""
        assert body["method"] == "reload_weights"
        config, path = AutoConfig.from_pretrained(self.base), body["kwargs"]["weights_path"]
        self._model, report = AutoModelForCausalLM.from_pretrained(
            path, config=config, generation_config=GenerationConfig(), output_loading_info=True
        )
        assert not any(report.values()), report
        self.reloads += 1
        return 200, {"results": [None]}

    def update_weight_version(self, body):
        self.label = body["new_version"]
        return 200, {}

    def weight_info(self, _):
        return 200, {"weight_version": self.label}

    def pause(self, _):
        self.is_paused = True
        return 200, {}

    def resume(self, _):
        self.is_paused = False
        self.has_loaded.set()
        return 200, {}

    def completions(self, body):
        if self.is_paused:
            return 503, "paused"
        if "model" in body and body["model"] not in self.adapters:
            return 404, "no such model"
        model = self.adapters[body["model"]] if "model" in body else self.model
        self.prompts.append(body["prompt"])
        generator = torch.Generator().manual_seed(body["seed"])
        return 200, {
            "choices": [{"index": index, **self._sample(model, body, generator)} for index in range(body["n"])]
        }

    @torch.no_grad()
    def _sample(self, model, body, generator):
        ids, logprobs = [], []
        while len(ids) < body["max_tokens"] and not {*ids[-1:]} & {*body["stop_token_ids"]}:
            every = (model(torch.tensor([body["prompt"] + ids])).logits[0, -1] / body["temperature"]).log_softmax(0)
            ids.append(int(torch.multinomial(every.exp(), 1, generator=generator)))
            logprobs.append(float(every[ids[-1]]) + self.shift)
        spans = [{"version": self.label, "start": 0, "end": len(ids)}]
        return {
            "token_ids": ids,
            "logprobs": {"token_logprobs": logprobs},
            "finish_reason": "stop" if ids[-1] in body["stop_token_ids"] else "length",
            "weight_versions": spans if body.get("return_weight_versions") else None,
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._serve(None)

    def do_POST(self):
        self._serve(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _serve(self, body):
        own, route = self.server.stand_in, self.path.partition("?")[0].rpartition("/")[2]
        if (answer := own.fault(route)) == "silence":
            return
        if not answer:
            with _ONE_AT_A_TIME:
                answer = (200, {route: own.is_paused}) if route == "is_paused" else getattr(own, route)(body)
        with suppress(ConnectionError):  # The run has given up on it.
            self.send_response(answer[0])
            self.end_headers()
            self.wfile.write(json.dumps(answer[1]).encode())

    def log_message(self, *_):
        pass
