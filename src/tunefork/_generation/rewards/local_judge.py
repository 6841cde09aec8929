"""A judge that runs in this job. Its verdict is begun for it, so that even a small model goes on with a number."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._config import ModelSettings
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Completion
from tunefork._data.problems import BadRecordError, Place
from tunefork._data.schema.messages import Message
from tunefork._data.schema.records import Conversation
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.turns import Turn, TurnWriter
from tunefork._generation.hosts import Peers
from tunefork._generation.rewards.judge import JudgeModel
from tunefork._generation.rewards.verdicts import Request, Verdict
from tunefork._generation.sampling import Sampler, SamplingRequest
from tunefork._models.location import digest_of_files
from tunefork._models.source import ModelSource, open_other_model

# Room for a number, and for what shows its scale, as in " 1 out of 10".
VERDICT_TOKENS = 10
# A stop loses at most these.
_REQUESTS_AT_ONCE = 128


def open_judge_source(name: str, trust_remote_code: bool) -> ModelSource:
    source = open_other_model("--judge", ModelSettings(model=name, trust_remote_code=trust_remote_code))
    if source.is_reward_model:
        raise RefusedError(f"--judge {name} is a reward model, which reads no rubric. Give it as a metric or reward.")
    return source


class LocalJudge(JudgeModel):
    def __init__(self, source: ModelSource, system: Message | None, template_args: Mapping[str, Any] | None) -> None:
        """The last two are the defaults that the judge was trained with."""
        self.source, self._system, self._template_args = source, system, template_args
        self._writer, self._encoder = TurnWriter(source.tokenizer, source.stop_ids), Encoder(source.tokenizer)
        self.stop_ids = {*source.stop_ids, self._turn(Request("Judge.", "Score")).stop_id}

    def sample_with(self, sampler: Callable[[], Sampler], ranks: Peers) -> None:
        """`sampler` is called only for verdicts that are not kept, and by all ranks alike."""
        self._sampler, self.ranks = sampler, ranks

    def identity(self) -> object:
        source = self.source
        files = source.digest(), digest_of_files(source.tokenizer_files), source.config_changes, source.quantize
        return *files, self._system, self._template_args, VERDICT_TOKENS

    def check(self, shortest: Request) -> None:
        if problem := self._why_too_long(self._prompt(shortest)):
            raise RefusedError(f"The rubric leaves no room for a reply: {problem} Shorten it, or name another --judge.")

    def verdicts(self, requests: Sequence[Request]) -> Iterator[list[Verdict]]:
        for start in range(0, len(requests), _REQUESTS_AT_ONCE):
            some = requests[start : start + _REQUESTS_AT_ONCE]
            prompts = list(map(self._prompt, some))
            problems = list(map(self._why_too_long, prompts))
            fitting = [SamplingRequest(ids, (n,), 1) for n, ids in enumerate(prompts) if not problems[n]]
            drawn = iter(self._sampler()(fitting) if fitting else ())
            yield [
                Verdict(error=problem) if problem else self._verdict(request, next(drawn)[0])
                for request, problem in zip(some, problems, strict=True)
            ]

    def _turn(self, request: Request) -> Turn:
        messages = [*filter(None, [self._system]), {"role": "user", "content": request.text}]
        asked = Conversation(
            Place(Path("judge"), 0, 0),
            messages,
            replies=[],
            tools=None,
            plain_prompt=f"{request.text}\n\n",
            prefill=f"{request.label}:",
            template_args=self._template_args,
        )
        try:
            return self._writer.asking(asked)
        except BadRecordError as error:
            raise RefusedError(f"--judge {self.source.files.name} cannot be prompted: {error}") from None

    def _prompt(self, request: Request) -> NDArray[np.int32]:
        return np.array(self._encoder.prompts([self._turn(request)])[0], np.int32)

    def _why_too_long(self, prompt: NDArray[np.int32]) -> str:
        needed, context = len(prompt) + VERDICT_TOKENS, self.source.context_length
        if context and needed > context:
            return f"the request takes {needed:,} tokens, and the judge reads at most {context:,}."
        return ""

    def _verdict(self, request: Request, completion: Completion) -> Verdict:
        ids = completion.ids[: len(completion.ids) - completion.has_stopped].tolist()
        text = self.source.tokenizer.decode(ids, clean_up_tokenization_spaces=False).lstrip()
        # What follows a whole number is not waited for.
        is_whole = completion.has_stopped or re.match(r"\S+\s", text)
        first_line = text.partition("\n")[0]
        return Verdict(f"{request.label}: {first_line}", is_cut_off=not is_whole)
