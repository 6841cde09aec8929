"""A sampler with another engine: a vLLM server, which is given the adapter before each rollout."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import httpx2
import numpy as np
import torch
from pydantic import BaseModel, FiniteFloat, ValidationError
from safetensors.torch import save_file

from tunefork._core.choices import Choice
from tunefork._core.errors import PreparationError, RefusedError, first_line
from tunefork._core.sequences import Completion
from tunefork._core.terminal import warn
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import local_part
from tunefork._generation.hosts import on_first_rank
from tunefork._generation.sampling.batching import SamplingRequest
from tunefork._generation.sampling.gumbel import seed_of
from tunefork._generation.settings import ServerSettings
from tunefork._models.policy import Policy, nonzero_lora_b

_REQUESTS_AT_ONCE = 64
_SECONDS_TO_ANSWER_AT_START, _SECONDS_TO_UNLOAD, _LONGEST_PAUSE = 20, 5, 15
# The mean gap in log-probability. In bf16 the same model is 0.01 to 0.04 from its fp32 self.
_LARGEST_GAP = 0.1
_PROBE_TOKENS = 24
_HOW_TO_SERVE = (
    "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora --max-lora-rank at least --rank, "
    "--logprobs-mode processed_logprobs --generation-config vllm."
)


class _Logprobs(BaseModel):
    token_logprobs: list[FiniteFloat]


class _Choice(BaseModel):
    index: int
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str


class _Completions(BaseModel):
    choices: list[_Choice]


class _Model(BaseModel):
    id: str
    parent: str | None = None
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[_Model]


class _UnavailableError(Exception):
    """A failure that may pass."""


def refuse_absent_server(settings: ServerSettings, longest: int) -> None:
    """Before the weights load. `longest` is the most tokens that a prompt can have with its completion."""
    try:
        answer = _call(str(settings.sampler), "models", None, _SECONDS_TO_ANSWER_AT_START)
        bases = [each for each in _Models.model_validate_json(answer).data if not each.parent]
    except (_UnavailableError, PreparationError, ValidationError) as error:
        raise RefusedError(f"No vLLM server answers at --sampler {settings.sampler}: {first_line(error)}") from None
    if (limit := bases and bases[0].max_model_len) and longest > limit:
        raise RefusedError(
            f"The server takes {limit:,} tokens, and a prompt with its completion can have {longest:,}. "
            "Raise its --max-model-len, or lower --max-length or --max-new-tokens."
        )


def _call(url: str, route: str, body: dict[str, Any] | None, seconds: float) -> bytes:
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("VLLM_API_KEY")) else {}
    try:
        answer = httpx2.request(
            "POST" if body else "GET", f"{url}/v1/{route}", json=body, headers=headers, timeout=seconds
        )
    except httpx2.HTTPError as error:
        raise _UnavailableError(first_line(error)) from None
    problem = f"/v1/{route} gave {answer.status_code}, {answer.text!r:.300}"
    # A server that has started again no longer knows the adapter.
    if (
        answer.status_code in (408, 429)
        or answer.is_server_error
        or (answer.status_code, route) == (404, "completions")
    ):
        raise _UnavailableError(problem)
    if not answer.is_success:
        raise PreparationError(f"{problem}.")
    return answer.content


class ServerSampler:
    """All ranks make the same calls, and rank 0 talks to the server."""

    def __init__(
        self,
        policy: Policy,
        parallel: Parallel,
        stop_ids: Collection[int],
        temperature: float,
        settings: ServerSettings,
    ) -> None:
        self._policy, self._parallel, self._settings = policy, parallel, settings
        self._stop_ids, self._temperature, self._url = sorted(stop_ids), temperature, str(settings.sampler)
        self._adapter: dict[str, Any] = {}
        self._is_loaded = self._is_checked = False
        self._answered_at = 0.0

    def check(self, text_ids: np.ndarray) -> Choice[bool]:
        """By what it does, since a served name says little: it must score its own samples as our model does."""
        config = self._policy.model.active_peft_config
        for name in ("trainable_token_indices", "use_dora", "modules_to_save", "rank_pattern", "alpha_pattern"):
            if getattr(config, name, None):
                raise RefusedError(
                    f"--sampler serves a plain LoRA, and this adapter has {name}. Leave out --sampler, or start a new "
                    "adapter on an export, with --train-tokens none and --targets that name no experts."
                )
        prompt = np.resize(text_ids, _PROBE_TOKENS).astype(np.int32)
        try:
            with nonzero_lora_b(self._policy), self.with_one_policy():
                (drawn,) = self([SamplingRequest(prompt, (0,), 4, min(_PROBE_TOKENS, self._settings.new_tokens))])
                gap = self._gap(prompt, drawn)
        except PreparationError as error:
            raise RefusedError(f"{error} It must also see --sampler-folder. {_HOW_TO_SERVE}") from None
        if self._parallel.ranks.broadcast_object(gap > _LARGEST_GAP):
            raise RefusedError(
                f"The server's log-probabilities are {gap:.2f} from this model's, over the limit of {_LARGEST_GAP}. "
                f"It must serve the base of {self._settings.model}, and apply adapters. {_HOW_TO_SERVE}"
            )
        self._is_checked = True
        return Choice(True, f"its log-probabilities are {gap:.3f} from ours")

    @torch.no_grad()
    def _gap(self, prompt: np.ndarray, drawn: Sequence[Completion]) -> float:
        ours = self._policy([each.after(prompt) for each in drawn], self._temperature).cpu().numpy()
        return float(np.abs(ours - np.concatenate([each.logprobs for each in drawn])).mean())

    @contextmanager
    def with_one_policy(self) -> Iterator[None]:
        """The server has the adapter as it is now, under a new name, since it caches prompts by that."""
        named = self._policy.trainable().items()
        weights = {
            name.replace(".default.", "."): self._parallel.full_tensor(each, local_part(each)) for name, each in named
        }
        with ExitStack() as stack:

            def save() -> None:
                try:
                    folder = stack.enter_context(
                        TemporaryDirectory(prefix="tunefork-", dir=self._settings.sampler_folder)
                    )
                    self._policy.model.active_peft_config.save_pretrained(folder)
                    save_file(
                        {name: each.contiguous() for name, each in weights.items()},
                        Path(folder, "adapter_model.safetensors"),
                    )
                    for path in (Path(folder), *Path(folder).iterdir()):
                        path.chmod(0o755 if path.is_dir() else 0o644)  # The server may be another user's.
                except OSError as error:
                    raise PreparationError(f"Cannot write the adapter for the server: {error}.") from None
                self._adapter, self._is_loaded = {"lora_name": f"tunefork-{uuid4().hex}", "lora_path": folder}, False
                stack.callback(self._unload)

            on_first_rank(self._parallel.ranks, save, "")
            yield

    def __call__(self, requests: Sequence[SamplingRequest]) -> list[list[Completion]]:
        return on_first_rank(self._parallel.ranks, lambda: self._with_retries(requests), "The server had not answered.")

    def _with_retries(self, requests: Sequence[SamplingRequest]) -> list[list[Completion]]:
        drawn: dict[int, list[Completion]] = {}
        timeout, pause = self._settings.sampler_timeout, 0.25
        self._answered_at = time.monotonic()

        def seconds_left() -> float:
            return max(self._answered_at + timeout - time.monotonic(), 0.01)

        while True:
            try:
                self._attempt(requests, drawn, lambda: min(timeout / 2, seconds_left()))
                return [drawn[index] for index in range(len(requests))]
            except _UnavailableError as error:
                # At the start, a failure is far more likely to be in how the server is set up.
                if pause >= seconds_left() or not self._is_checked:
                    raise PreparationError(f"The server at {self._url} did not answer in time: {error}.") from None
                warn(f"The server at {self._url} failed, and is tried again for {seconds_left():.0f} s: {error}.")
            self._unload()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _attempt(
        self, requests: Sequence[SamplingRequest], drawn: dict[int, list[Completion]], seconds_left: Callable[[], float]
    ) -> None:
        if not self._is_loaded:
            _call(self._url, "load_lora_adapter", self._adapter, seconds_left())
            self._is_loaded = True

        def complete(index: int) -> None:
            drawn[index] = self._complete(requests[index], seconds_left())
            self._answered_at = time.monotonic()

        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            list(pool.map(complete, [index for index in range(len(requests)) if index not in drawn]))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _complete(self, request: SamplingRequest, seconds: float) -> list[Completion]:
        most = request.most_tokens or self._settings.new_tokens
        body = {
            **{"model": self._adapter["lora_name"], "prompt": request.prompt.tolist(), "n": request.count},
            **{"max_tokens": most, "temperature": self._temperature, "seed": seed_of(request.key, 0)[0]},
            **{"logprobs": 0, "return_token_ids": True, "stop_token_ids": self._stop_ids},
            # Whatever the model's generation config says.
            **{"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0},
        }
        try:
            choices = _Completions.model_validate_json(_call(self._url, "completions", body, seconds)).choices
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"])) or "JSON"
            raise PreparationError(f"The server's answer has no usable {place}.") from None
        if any(each.finish_reason not in ("stop", "length") for each in choices):
            raise _UnavailableError("it broke off a completion")
        vocabulary = range(len(self._policy.output_layer.weight))
        for each in choices:
            ids = each.token_ids
            if not 0 < len(ids) == len(each.logprobs.token_logprobs) <= most or not all(
                map(vocabulary.__contains__, ids)
            ):
                raise PreparationError("The server's tokens do not fit the request or the model.")
        if len(choices) != request.count:
            raise PreparationError(f"The server gave {len(choices)} completions, and not {request.count}.")
        return [
            Completion(
                np.array(each.token_ids, np.int32),
                np.array(each.logprobs.token_logprobs, np.float32),
                each.finish_reason == "stop",
            )
            for each in sorted(choices, key=lambda each: each.index)
        ]

    def _unload(self) -> None:
        """A server that has died holds nothing."""
        self._is_loaded = False
        with suppress(_UnavailableError, PreparationError):
            _call(self._url, "unload_lora_adapter", {"lora_name": self._adapter["lora_name"]}, _SECONDS_TO_UNLOAD)
