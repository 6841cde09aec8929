"""`--sampler` against a local stand-in for vLLM, which samples with transformers and peft."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from calling import TOOLS, save_calling_model
from oracles import column
from peft import PeftModel
from tiny import save_tiny_model
from transformers import AutoModelForCausalLM

import tunefork
from tunefork._objectives.rollout import truncated_weights

PROMPTS = [{"prompt": f"What is {number}?"} for number in range(4)]


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "base", "max_model_len": self.server.context}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        route = self.path.removeprefix("/v1/")
        if fault := server.fault(route):
            return None if fault == "silence" else self.answer(*fault)
        if route == "load_lora_adapter":
            base = AutoModelForCausalLM.from_pretrained(server.base)
            server.adapters[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"]).eval()
            return self.answer(200, "loaded")
        if route == "unload_lora_adapter":
            return self.answer(200 if server.adapters.pop(body["lora_name"], None) else 404, "")
        if body["model"] not in server.adapters:
            return self.answer(404, "no such model")
        generator = torch.Generator().manual_seed(body["seed"])
        return self.answer(200, {"choices": [self.choice(body, index, generator) for index in range(body["n"])]})

    @torch.no_grad()
    def choice(self, body, index, generator):
        ids, logprobs = [], []
        while len(ids) < body["max_tokens"] and not {*ids[-1:]} & {*body["stop_token_ids"]}:
            logits = self.server.adapters[body["model"]](torch.tensor([body["prompt"] + ids])).logits[0, -1]
            every = (logits / body["temperature"]).log_softmax(0)
            ids.append(int(torch.multinomial(every.exp(), 1, generator=generator)))
            logprobs.append(float(every[ids[-1]]) + self.server.shift)
        reason = "stop" if ids[-1] in body["stop_token_ids"] else "length"
        return {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(llama):
    own = HTTPServer(("127.0.0.1", 0), StandIn)
    vars(own).update(base=llama, adapters={}, shift=0, context=4096, fault=lambda _: None)
    own.url = f"http://127.0.0.1:{own.server_port}"
    threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
    yield own
    own.shutdown()
    own.server_close()


def low_ids(completion_ids):
    return [sum(token < 160 for token in ids) / len(ids) for ids in completion_ids]


@pytest.fixture
def grpo(llama, server, tmp_path_factory):
    def run(method=tunefork.grpo, **settings):
        defaults = {"model": llama, "data": PROMPTS, "sampler": server.url, "steps": 2, "batch_size": 2, "lr": 0.02}
        defaults |= {"group_size": 4, "max_new_tokens": 4, "device": "cpu", "precision": "fp32", "train_tokens": "none"}
        defaults |= {"reward": f"{__file__}:low_ids"} if method is tunefork.grpo else {}
        return method(**{**defaults, "out": tmp_path_factory.mktemp("run"), **settings})

    return run


def after_step(number, action):
    return lambda line: action() if line["step"] == number else None


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize(
    "options", [{"temperature": 0.7}, pytest.param({"nproc": 2, "parallel": "fsdp"}, marks=pytest.mark.slow)]
)
def test_the_server_samples_from_each_steps_adapter_and_keeps_none(grpo, server, options):
    run = grpo(steps=3, **options)
    assert (max(column(run, "sampler_gap")) < 1e-5, run.info["update_norm"] > 0.1, server.adapters) == (True, True, {})


def test_a_gap_between_the_engines_is_logged_and_weighs_the_gradient(grpo, server):
    (exact,) = grpo(steps=1).metrics
    server.shift = 0.05
    (shifted,) = grpo(steps=1).metrics
    assert (shifted["sampler_gap"], shifted["grad_norm"] / exact["grad_norm"]) == pytest.approx(
        (0.05, 0.95123), rel=1e-3
    )
    weights, truncated = truncated_weights(torch.tensor([0.5, 1.5, 30]).log())
    assert (weights.tolist(), int(truncated)) == (pytest.approx([0.5, 1.5, 2]), 1)


def test_distill_weighs_a_position_by_the_tokens_before_it(grpo, server, tmp_path):
    options = {"teacher": save_tiny_model(tmp_path, "qwen2"), "on_policy": True, "steps": 1}
    losses = []
    for server.shift in (0, 0.05):
        losses += [column(grpo(tunefork.distill, max_new_tokens=most, **options), "loss")[0] for most in (1, 4)]
    assert (losses[2] / losses[0], losses[3] / losses[1]) == (pytest.approx(1), pytest.approx(0.93, abs=0.02))


def test_episodes_with_tools_run_on_the_server(grpo, server, tmp_path):
    server.base = save_calling_model(tmp_path / "model")
    (tmp_path / "tools.py").write_text(TOOLS)
    (line,) = grpo(model=server.base, tools=tmp_path / "tools.py", max_new_tokens=300, max_turns=3, steps=1).metrics
    assert (line["turns"] > 1, line["sampler_gap"] < 1e-5) == (True, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"base": "other"}, "must serve the base"),
        ({"context": 8}, "--max-model-len"),
        ({"fault": lambda _: (404, "Not Found")}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        ({"fault": lambda route: route == "completions" and (200, {"choices": [{"index": 0}]})}, "token_ids"),
    ],
)
def test_a_server_that_is_set_up_wrongly_is_refused(grpo, server, tmp_path, change, words):
    vars(server).update({"base": save_tiny_model(tmp_path, initializer_range=0.2)} if "base" in change else change)
    with pytest.raises(tunefork.RefusedError, match=words):
        grpo()


def test_an_absent_server_is_refused(grpo, server):
    server.shutdown()
    server.server_close()
    with pytest.raises(tunefork.RefusedError, match="No vLLM server answers"):
        grpo()


@pytest.mark.parametrize(
    "option", [{"adapter": "dora"}, {"adapter": "none"}, {"quantize": "nf4"}, {"modules_to_save": "norm"}]
)
def test_all_but_lora_is_refused_by_name(grpo, option):
    with pytest.raises(tunefork.RefusedError, match=f"plain LoRA.*--{next(iter(option)).replace('_', '-')}"):
        grpo(**option)


def test_a_server_that_starts_again_gets_the_adapter_again(grpo, server):
    faults = []

    def fault(route):
        if route == "completions" and faults:
            server.adapters.clear()
            time.sleep(4.2 if len(faults) == 1 else 0)  # It stalls.
            return faults.pop()
        return None

    server.fault = fault
    run = grpo(sampler_timeout=8, callbacks=after_step(1, lambda: faults.extend(["silence", (503, "busy")])))
    assert (faults, column(run, "grad_norm")) == ([], column(grpo(), "grad_norm"))


@pytest.mark.parametrize("stalls", [False, True])
@pytest.mark.sampled(every=2)
def test_a_server_that_dies_or_stalls_makes_the_run_save_and_stop(grpo, server, tmp_path, stalls):
    mended = threading.Event()

    def fault(route):
        return route == "completions" and (mended.wait(3 * stalls) or True) and "silence"

    with pytest.raises(tunefork.RunFailedError, match=r"did not answer in time.*tunefork resume"):
        grpo(out=tmp_path, sampler_timeout=2, callbacks=after_step(1, lambda: vars(server).update(fault=fault)))
    server.fault = lambda _: None
    mended.set()
    assert column(tunefork.resume(tmp_path, sampler=server.url, sampler_timeout=60), "grad_norm") == column(
        grpo(), "grad_norm"
    )
