"""A sampler with another engine: vLLM servers, which are given the policy's weights before each rollout."""

import shlex
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors import SafetensorError

from tunefork._core.choices import Choice
from tunefork._core.cleanup import at_end_of_command
from tunefork._core.errors import PreparationError, RefusedError
from tunefork._core.sequences import Completion
from tunefork._core.terminal import warn
from tunefork._distributed.parallel import Parallel
from tunefork._generation.sampling.batching import SamplingRequest
from tunefork._generation.sampling.gumbel import seed_of
from tunefork._generation.sampling.server_files import LORA_RANKS, Capture, why_no_room, why_whole
from tunefork._generation.sampling.server_pool import ABANDONED, Member, ServerPool
from tunefork._generation.sampling.server_versions import (
    AdapterVersion,
    Version,
    WholeVersion,
    give_back,
    is_untouched,
    new_run_name,
    why_taken,
)
from tunefork._generation.sampling.vllm_api import RejectedError, Server, ServerError
from tunefork._generation.settings import ServerSettings
from tunefork._models.policy import Policy, nonzero_lora_b
from tunefork._models.source import ModelSource, vllm_context_options

# The mean gap in log-probability. In bf16 the same model is 0.01 to 0.04 from its fp32 self.
_LARGEST_GAP = 0.1
_PROBE_TOKENS = 24
_SAMPLING_FLAGS = "--logprobs-mode processed_logprobs --generation-config vllm"


def refuse_absent_server(settings: ServerSettings, longest: int) -> None:
    """Before the weights load. `longest` is the most tokens that a prompt can have with its completion."""
    for server in map(Server, settings.sampler or ()):
        try:
            limit = server.base().max_model_len
        except ServerError as error:
            raise RefusedError(f"No vLLM server answers at --sampler {server.url}: {error}") from None
        if limit and longest > limit:
            raise RefusedError(
                f"The server at {server.url} takes {limit:,} tokens, and a prompt with its completion can have "
                f"{longest:,}. Raise its --max-model-len, or lower --max-length or --max-new-tokens."
            )
        # Other runs turn out to need whole weights only once their adapter is built.
        if settings.adapter in ("none", "dora") or settings.quantize != "none" or settings.modules_to_save:
            try:
                reason = why_taken(server)
            except ServerError as error:
                reason = f"{error}. Start it with VLLM_SERVER_DEV_MODE=1"
            if reason:
                raise RefusedError(f"This run must replace the weights of the server at {server.url}, but {reason}.")


class ServerSampler:
    """Rank 0 gives the servers the weights, and any rank may ask them for samples."""

    def __init__(
        self,
        policy: Policy,
        parallel: Parallel,
        stop_ids: Collection[int],
        temperature: float,
        settings: ServerSettings,
        source: ModelSource,
    ) -> None:
        self._policy, self._parallel, self._settings, self._source = policy, parallel, settings, source
        self._stop_ids, self._temperature = sorted(stop_ids), temperature
        self._members = [Member(Server(url)) for url in settings.sampler or ()]
        self._why_whole = why_whole(policy, source)
        self._vocabulary = range(policy.language_model.config.get_text_config().vocab_size)
        self._run, self._numbers = new_run_name(), count()
        self._pool: ServerPool | None = None

    def check(self, text_ids: np.ndarray) -> Choice[bool]:
        """By what they do, since a served name says little: each must score its own samples as our model does."""
        ranks, prompt = self._parallel.ranks, np.resize(text_ids, _PROBE_TOKENS).astype(np.int32)
        if self._why_whole and (reason := why_no_room(self._policy, self._source)):
            raise RefusedError(
                f"--sampler needs this model's whole weights, since {self._why_whole}, and a server of the base cannot "
                f"take them, since {reason}. Leave out --sampler, or train one step without it, export that run, and "
                "give the export to the servers and to --model."
            )
        request = SamplingRequest(prompt, (0,), 4, min(_PROBE_TOKENS, self._settings.new_tokens))
        for member in self._members if self._why_whole else ():
            self._refuse_another_model(member.server, request)
            if ranks.is_first:
                at_end_of_command(partial(give_back, member.server, self._run))
        gaps = []
        with nonzero_lora_b(self._policy):
            answers = ranks.broadcast_object(self._probe_all(request))
            for member, drawn in zip(self._members, answers, strict=True):
                at = f"The server at {member.server.url}"
                if isinstance(drawn, str):
                    raise RefusedError(f"{at} failed: {drawn}. It must see --sampler-folder. {self._how_to_serve()}")
                gaps.append(ranks.broadcast_object(self._gap(prompt, drawn)))
                if not gaps[-1] <= _LARGEST_GAP:
                    raise RefusedError(
                        f"{at} has log-probabilities that are {gaps[-1]:.2f} from this model's, over the limit of "
                        f"{_LARGEST_GAP}. It must serve the base of {self._settings.model}, and apply the weights "
                        f"that it is sent. {self._how_to_serve()}"
                    )
        sent = f"whole weights are sent, since {self._why_whole}" if self._why_whole else "the adapter is sent"
        return Choice(True, f"{sent}, and the log-probabilities are within {max(gaps):.3f} of ours")

    def _refuse_another_model(self, server: Server, request: SamplingRequest) -> None:
        """Before its weights are replaced: it must have the model's name, or else sample as the model does."""
        ranks, names = self._parallel.ranks, {Path(self._settings.model).name, Path(self._source.files.name).name}
        root, drawn, failure = "", None, None
        try:
            if ranks.is_first and is_untouched(server) and Path(root := server.base().root or "").name not in names:
                drawn = self._draw(server, None, request, self._settings.sampler_timeout)
        except ServerError as error:
            failure = f"The server at {server.url} failed: {error}. {self._how_to_serve()}"
        root, drawn, failure = ranks.broadcast_object((root, drawn, failure))
        if failure:
            raise RefusedError(failure)
        if drawn and not ranks.broadcast_object(self._gap(request.prompt, drawn)) <= _LARGEST_GAP:
            raise RefusedError(
                f"The server at {server.url} serves {root!r:.200}, and this run would replace those weights. "
                f"Start it on {self._source.files.name}, or use another."
            )

    def _probe_all(self, request: SamplingRequest) -> list[list[Completion] | str]:
        """On rank 0, each server's samples, or what went wrong. A failure now is in how it was set up, so is final."""
        try:
            version, remove = self._publish()
        except PreparationError as error:
            raise RefusedError(str(error)) from None
        if not remove:
            return []
        if self._why_whole:
            warn(
                f"The servers' own weights are replaced, since {self._why_whole}. They keep this run's afterwards, so "
                "start them again before any other use."
            )
        answers: dict[Member, list[Completion] | str] = {}

        def probe(member: Member) -> None:
            server, seconds = member.server, self._settings.sampler_timeout
            try:
                member.root = server.base().root
                version.load(server, seconds, is_first=True)
                answers[member] = self._draw(server, version, request, seconds)
            except ServerError as error:
                answers[member] = str(error)
            version.release(server)

        threads = [threading.Thread(target=probe, args=(each,), daemon=True) for each in self._members]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            remove()
        return [answers[each] for each in self._members]

    def _how_to_serve(self) -> str:
        if self._why_whole:
            dtype = str(self._policy.precision.dtype).removeprefix("torch.")
            variable, flags = "VLLM_SERVER_DEV_MODE", f"--dtype {dtype}"
        else:
            rank = min(each for each in LORA_RANKS if each >= self._policy.model.active_peft_config.r)
            variable, flags = "VLLM_ALLOW_RUNTIME_LORA_UPDATING", f"--enable-lora --max-lora-rank {rank}"
        context = "".join(f" {shlex.quote(word)}" for word in vllm_context_options(self._source))
        return f"Start it with {variable}=1 and {flags} --api-server-count 1 {_SAMPLING_FLAGS}{context}."

    @torch.no_grad()
    def _gap(self, prompt: np.ndarray, drawn: Sequence[Completion]) -> float:
        ours = self._policy([each.after(prompt) for each in drawn], self._temperature)
        logprobs = ours if ours.ndim == 1 else ours[:, 0]  # Beside PPO's values.
        return float(np.abs(logprobs.cpu().numpy() - np.concatenate([each.logprobs for each in drawn])).mean())

    @contextmanager
    def with_one_policy(self) -> Iterator[None]:
        """Inside, samples come from the weights as they were on entering, which all ranks do together.

        Rank 0 keeps the servers supplied, so it must stay until every host has its answers.
        """
        version, remove = self._publish()
        self._pool = ServerPool(self._members, version, self._draw, self._settings.sampler_timeout, remove)
        try:
            yield
        finally:
            self._pool.close()

    def submit(self, request: SamplingRequest) -> Future[list[Completion]]:
        """Returns at once, in any thread. A failure is a `PreparationError` in the future."""
        if self._pool:
            return self._pool.submit(request)
        future: Future[list[Completion]] = Future()
        future.set_exception(PreparationError(ABANDONED))
        return future

    def _publish(self) -> tuple[Version, Callable[[], None] | None]:
        """All ranks call it. Rank 0 also gets what removes the folder."""
        ranks, kind = self._parallel.ranks, WholeVersion if self._why_whole else AdapterVersion
        capture = Capture(self._policy, self._parallel, self._source, bool(self._why_whole))
        folder = failure = None
        if ranks.is_first:
            try:
                folder = TemporaryDirectory(prefix="tunefork-", dir=self._settings.sampler_folder)
                # The server may be another user's. But a whole model is shown to all only in a folder chosen for that.
                capture.write(Path(folder.name), bool(self._settings.sampler_folder) or not self._why_whole)
            except (OSError, SafetensorError) as error:
                failure = f"Cannot write the weights for the servers: {error}. Give another --sampler-folder."
                if folder:
                    folder.cleanup()
        capture.finish()
        run, path, failure = ranks.broadcast_object((self._run, folder.name if folder else "", failure))
        if failure:
            raise PreparationError(failure)
        return kind(run, next(self._numbers), path), folder.cleanup if folder else None

    def _draw(
        self, server: Server, version: Version | None, request: SamplingRequest, seconds: float
    ) -> list[Completion]:
        """With no version, from the weights that the server has."""
        most = request.most_tokens or self._settings.new_tokens
        body = {
            **{"prompt": request.prompt.tolist(), "n": request.count, **(version.request_fields if version else {})},
            **{"max_tokens": most, "temperature": self._temperature, "seed": seed_of(request.key, 0)[0]},
            **{"logprobs": 0, "return_token_ids": True, "return_weight_versions": True},
            # Whatever the model's generation config says.
            **{"stop_token_ids": self._stop_ids, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0},
        }
        samples = server.complete(body, seconds)
        if any(each.finish_reason not in ("stop", "length") for each in samples):
            raise ServerError("it broke off a completion")
        for each in samples:
            if version:
                version.check_labels([span.version for span in each.weight_versions or ()])
            ids = each.token_ids
            is_known = all(token in self._vocabulary for token in ids)
            if not (is_known and 0 < len(ids) == len(each.logprobs.token_logprobs) <= most):
                raise RejectedError("its tokens do not fit the request or the model")
        if len(samples) != request.count:
            raise RejectedError(f"it gave {len(samples)} completions, and not {request.count}")
        return [
            Completion(
                np.array(each.token_ids, np.int32),
                np.array(each.logprobs.token_logprobs, np.float32),
                each.finish_reason == "stop",
            )
            for each in sorted(samples, key=lambda each: each.index)
        ]
