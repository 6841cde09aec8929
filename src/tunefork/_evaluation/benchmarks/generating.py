"""Generating until a stop string, with a sampler that knows only stop tokens.

The sampler pauses at each token that may end a stop string. If it has not, the reply goes on in the next round, from
the keys and values that the sampler has kept. A stop string that no pause catches costs time, but is still cut off.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from numpy.typing import NDArray

from tunefork._core.errors import RefusedError
from tunefork._generation.sampling import Sampler, SamplingRequest

# Each round waits for its longest reply, so the last one runs to the end without pausing.
_ROUNDS = 8
# Options that the sampler lacks, with the value at which they do nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "top_p": 1, "top_k": 0, "min_p": 0}
_ONLY_FOR_SAMPLING = ("top_p", "top_k", "min_p")


@dataclass(frozen=True)
class Generation:
    """What a task asks of its replies."""

    until: tuple[str, ...]
    most_tokens: int
    temperature: float

    @classmethod
    def of(cls, request: Any) -> Self:
        options = normalize_gen_kwargs(request.args[1], DEFAULT_MAX_GEN_TOKS)
        until, most_tokens = tuple(filter(None, options.pop("until"))), options.pop("max_gen_toks")
        temperature = float(options.pop("temperature", 0)) * bool(options.pop("do_sample"))
        for name, value in options.items():
            if value is not None and value != _NEUTRAL.get(name) and (temperature or name not in _ONLY_FOR_SAMPLING):
                raise RefusedError(
                    f"The benchmark {request.task_name} generates with {name}: {value}, which --benchmark lacks. "
                    "Include its file in one of your own, and give that other generation_kwargs."
                )
        if most_tokens < 1 or not all(isinstance(each, str) for each in until):
            raise RefusedError(f"The benchmark {request.task_name} needs texts as `until`, and `max_gen_toks` over 0.")
        return cls(until, most_tokens, temperature)


class Replies:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = sorted({*stop_ids, tokenizer.eos_token_id} - {None})
        self._pauses = cache(self._find_pauses)

    def draw(
        self, sampler: Sampler, prompts: Sequence[NDArray[np.int32]], seeds: Sequence[int], asked: Generation
    ) -> list[list[int]]:
        """Each reply ends with a stop token, with the token that ends a stop string, or at the limit."""
        replies: list[list[int]] = [[] for _ in prompts]
        going = list(range(len(prompts)))
        with sampler.with_one_policy():
            for rounds_left in reversed(range(_ROUNDS)):
                sampler.stop_ids = [*self.stop_ids, *(self._pauses(asked.until) if rounds_left else ())]
                requests = [
                    SamplingRequest(
                        np.concatenate([prompts[row], np.array(replies[row], np.int32)]),
                        key=(seeds[row], len(replies[row])),
                        count=1,
                        most_tokens=asked.most_tokens - len(replies[row]),
                        may_be_followed=bool(rounds_left),
                    )
                    for row in going
                ]
                for row, (completion,) in zip(going, sampler(requests), strict=True):
                    replies[row] += completion.ids.tolist()
                if not (going := [row for row in going if not self._is_finished(replies[row], asked)]):
                    break
        return [self._up_to_stop(ids, asked.until) for ids in replies]

    def text(self, ids: list[int], asked: Generation) -> str:
        until = [*asked.until, *filter(None, [self._tokenizer.eos_token])]
        return postprocess_generated_text(self._tokenizer.decode(ids, skip_special_tokens=True), until, None)

    def _is_finished(self, ids: list[int], asked: Generation) -> bool:
        return len(ids) == asked.most_tokens or ids[-1] in self.stop_ids or self._has_stop(ids, asked.until)

    def _has_stop(self, ids: list[int], until: tuple[str, ...]) -> bool:
        """A stop string may be a special token's name, so those stay in the text."""
        text = self._tokenizer.decode(ids)
        return any(each in text for each in until)

    def _up_to_stop(self, ids: list[int], until: tuple[str, ...]) -> list[int]:
        return ids[: bisect_left(range(len(ids)), True, key=lambda count: self._has_stop(ids[:count], until))]

    def _find_pauses(self, until: tuple[str, ...]) -> set[int]:
        """The tokens that hold a whole stop string, and those that usually end one."""
        pauses = {token for stop in until for token, text in enumerate(self._token_texts) if stop in text}
        for before, stop, after in product(("", " ", "."), until, ("", "A", " A", "\n")):
            ids = self._tokenizer.encode(before + stop + after, add_special_tokens=False)
            pauses.update(self._up_to_stop(ids, (stop,))[-1:])
        return pauses

    @cached_property
    def _token_texts(self) -> list[str]:
        return self._tokenizer.batch_decode([[token] for token in range(len(self._tokenizer))])
