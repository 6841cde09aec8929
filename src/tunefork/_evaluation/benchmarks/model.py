"""lm-evaluation-harness's model interface. It tokenises, cuts and stops as the harness's own `hf` model does."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

import jinja2
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from numpy.typing import NDArray

from tunefork._core.errors import RefusedError, first_line
from tunefork._core.files import json_digest
from tunefork._core.kept import KeptAnswers
from tunefork._core.phases import counting, phase
from tunefork._core.sequences import TokenSequence
from tunefork._core.terminal import say
from tunefork._distributed.parallel import Parallel
from tunefork._evaluation.benchmarks.generating import Generation, Replies
from tunefork._evaluation.benchmarks.likelihoods import Likelihood, Likelihoods
from tunefork._evaluation.benchmarks.settings import BenchmarkSettings
from tunefork._generation.sampling.sampler import DecodingPlan, Sampler
from tunefork._job.building import load_frozen_policy
from tunefork._job.hardware import Hardware
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource

# A task's requests are neighbours, so a large benchmark loses little by being tokenised in slices.
_REQUESTS_AT_ONCE = 4096
# Of the tokens that saturate the device: the replies that are drawn, and then kept, together.
_REPLIES_SHARE = 1 / 8
_CHECKED_TEXT = "Question: Which of these is the largest, 3, 41 or 12?\nAnswer: The largest of them is 41.\n\n" * 4


class Loaded(NamedTuple):
    policy: Policy
    parallel: Parallel
    decoding: DecodingPlan
    likelihoods: Likelihoods


class ForestModel(TemplateLM):
    def __init__(
        self, source: ModelSource, hardware: Hardware, kept: KeptAnswers, settings: BenchmarkSettings, new_tokens: int
    ) -> None:
        super().__init__()
        self._source, self._hardware, self._kept = source, hardware, kept
        self._settings, self._new_tokens = settings, new_tokens
        self.tokenizer = source.tokenizer
        context = resolve_max_length(source.config, self.tokenizer)
        context -= source.adapter_config.get("num_virtual_tokens") or 0
        self.max_length = min(settings.benchmark_length or context, context)
        # For the user: the requests that lost their start, and the prompts that lost their system message.
        self.cut_count = self.without_system_count = 0
        self._scored_count = 0
        self._replies = Replies(self.tokenizer, source.stop_ids)
        # A question's context comes again with each of its choices.
        self._encode = lru_cache(maxsize=4)(self.tokenizer.encode)
        self._prefix = self.tokenizer.decode(self.prefix_token_id)

    @cached_property
    def loaded(self) -> Loaded:
        """Not before it is needed, since every answer may have been kept."""
        text = np.array(self.tokenizer.encode(_CHECKED_TEXT), np.int32)
        policy, plan = load_frozen_policy(self._source, self._hardware, text, self._new_tokens)
        parallel = Parallel(policy, self._hardware.ranks)
        # `eval`'s settings have --micro-tokens beside the benchmarks' own.
        likelihoods = Likelihoods(policy, parallel, getattr(self._settings, "micro_tokens", None))
        return Loaded(policy, parallel, plan.decoding or DecodingPlan.reference("no task was to generate"), likelihoods)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What the first token of a text is predicted from."""
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return ""  # It only names a cache of prompts, which is off.

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)
        return self._encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending)
        except jinja2.TemplateError as error:
            others = [each for each in chat_history if each["role"] != "system"]
            if others == chat_history:
                raise RefusedError(
                    f"The chat template fails on a benchmark's prompt: {first_line(error)}. Drop --benchmark-chat."
                ) from None
        self.without_system_count += 1
        return self.apply_chat_template(others, add_generation_prompt)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[Likelihood]:
        found, self._scored_count = [], 0
        with phase("scoring the benchmarks' answers", len(requests), lambda: self._scored_count):
            for start in range(0, len(requests), _REQUESTS_AT_ONCE):
                found += super().loglikelihood(requests[start : start + _REQUESTS_AT_ONCE], disable_tqdm=True)
        return found

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Likelihood]:
        return self._likelihoods([self._sequence(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        texts = [self._windows(each.args[0]) for each in counting("tokenising the benchmarks' texts", requests)]
        windows, self._scored_count = [window for text in texts for window in text], 0
        with phase("scoring the benchmarks' texts", len(windows), lambda: self._scored_count):
            found = iter(self._likelihoods(windows))
        return [sum(value for value, _ in islice(found, len(text))) for text in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        stop_ids, repeats = self._replies.stop_ids, Counter[int]()
        keys, prompts = [], defaultdict[Generation, dict[str, NDArray[np.int32]]](dict)
        for request in counting("tokenising the benchmarks' prompts", requests):
            asked = Generation.of(request)
            prompt = self._prompt(request, asked)
            # The harness passes one request several times for several samples, each of which needs its own noise.
            repeats[id(request)] += bool(asked.temperature)
            keys.append(_key(prompt, "reply", vars(asked), stop_ids, repeats[id(request)]))
            prompts[asked][keys[-1]] = prompt
        texts = self._kept.get(keys)
        size = int(self._hardware.device.saturating_tokens * _REPLIES_SHARE)
        for asked, own in prompts.items():
            waiting = [key for key in own if key not in texts]
            for start in range(0, len(waiting), size):
                new = self._generate({key: own[key] for key in waiting[start : start + size]}, asked)
                self._kept.put(new)
                texts |= new
                if len(waiting) > size:  # The sampler shows only the progress of its own call.
                    say(f"The benchmarks have {len(texts):,} of {len(set(keys)):,} replies.")
        return [texts[key] for key in keys]

    def _generate(self, prompts: dict[str, NDArray[np.int32]], asked: Generation) -> dict[str, str]:
        policy, parallel, decoding, _ = self.loaded
        sampler = Sampler(policy, parallel, self._replies.stop_ids, asked.most_tokens, asked.temperature, decoding)
        drawn = self._replies.draw(sampler, list(prompts.values()), [int(key, 16) for key in prompts], asked)
        return {key: self._replies.text(ids, asked) for key, ids in zip(prompts, drawn, strict=True)}

    def _prompt(self, request: Any, asked: Generation) -> NDArray[np.int32]:
        if (room := self.max_length - asked.most_tokens) < 1:
            raise RefusedError(
                f"The benchmark {request.task_name} generates up to {asked.most_tokens:,} tokens, which leaves no room "
                f"for a prompt in {self.max_length:,}. Lower its max_gen_toks, or raise --benchmark-length."
            )
        text, bos = request.args[0], self.tokenizer.bos_token
        ids = self.tok_encode(text, add_special_tokens=not (bos and text.startswith(bos)))
        self.cut_count += len(ids) > room
        return np.array(ids[-room:], np.int32)

    def _windows(self, text: str) -> list[TokenSequence]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1)
        return [self._sequence(*make_disjoint_window(each)) for each in windows]

    def _sequence(self, context: list[int], continuation: list[int]) -> TokenSequence:
        if not context or not 0 < len(continuation) <= self.max_length:
            text = self.tokenizer.decode(context + continuation)[-60:]
            raise RefusedError(
                f"A benchmark scores {len(continuation):,} tokens after {len(context):,}, in a text that ends with "
                f"{text!r}. It needs a context, and from 1 to {self.max_length:,} tokens to score."
            )
        # The last token is never read, so one more fits.
        ids = np.array((context + continuation)[-self.max_length - 1 :], np.int32)
        self.cut_count += len(ids) < len(context) + len(continuation)
        return TokenSequence(ids, np.arange(len(ids)) >= len(ids) - len(continuation))

    def _likelihoods(self, sequences: Sequence[TokenSequence]) -> list[Likelihood]:
        keys = {each: _key(each.ids, "likelihood", each.target_count) for each in sequences}
        counts = Counter(keys.values())
        found = self._kept.get(list(counts))
        self._scored_count += sum(counts[key] for key in found)
        if waiting := {key: sequence for sequence, key in keys.items() if key not in found}:
            for part in self.loaded.likelihoods.of(list(waiting.values())):
                new = {keys[sequence]: value for sequence, value in part.items()}
                self._kept.put(new)
                found |= new
                self._scored_count += sum(counts[key] for key in new)
        return [(found[key][0], found[key][1]) for key in keys.values()]


def _key(ids: NDArray[np.int32], *rest: object) -> str:
    return json_digest(["benchmark", hashlib.sha256(ids.tobytes()).hexdigest(), *rest])
