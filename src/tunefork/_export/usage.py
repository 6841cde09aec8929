"""What an engine must be ready for: the run's prompts, its longest record, and the special tokens that it writes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from tunefork._core.errors import RefusedError
from tunefork._core.terminal import warn
from tunefork._data.problems import BadRecordError, BadRow, Place
from tunefork._data.schema.records import Conversation, Document, Record, sides_of
from tunefork._data.sources import DataSource
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.markers import free_special_ids
from tunefork._data.templates.turns import Turn, TurnWriter
from tunefork._job.inputs import Inputs, of_records
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.sources import open_sources
from tunefork._job.stored import Training
from tunefork._models.source import ModelSource
from tunefork._runs.folder import run_of_model

_RECORDS = 200
_LONGEST_DOCUMENT = 4000
_FIXED = (
    "What is 1234567 + 3.14159?  It's   spaced oddly,\n\n    and indented: x[10] = 2025;",
    "Translate: naïve café, Привет, 你好，世界。 DON'T stop at 100000 words.",  # noqa: RUF001
)


@dataclass(frozen=True)
class Case:
    """A prompt as training wrote it."""

    place: str
    # What an engine is asked. None for a document.
    asked: Conversation | None
    prompt: str
    ids: list[int]
    reply_ids: list[int]


class Usage:
    """The run's data is read only for what its prompt format does not say."""

    def __init__(self, source: ModelSource, prompts: PromptFormat, training: Training | None) -> None:
        self.source, self.prompts, self._training = source, prompts, training
        self.stop_ids = frozenset({*source.stop_ids, *prompts.stop_ids})
        self._writer, self._encoder = TurnWriter(source.tokenizer, self.stop_ids), Encoder(source.tokenizer)

    @property
    def longest(self) -> int | None:
        """The most tokens of a record with its reply. None where that is not known."""
        return self._extent[0] if self._extent else None

    @property
    def length_bound(self) -> int:
        """No record was longer. 0 if nothing at all is known."""
        return self.longest or self.source.context_length or 0

    @property
    def written_ids(self) -> frozenset[int] | None:
        """The added tokens that replies hold, apart from the stop tokens. None where they are not known."""
        return self._extent[1] - self.stop_ids if self._extent else None

    @property
    def label_ids(self) -> list[int]:
        """The special tokens that replies hold as words of their own, and not as markers of the chat template."""
        added, template = self.source.tokenizer.added_tokens_decoder, str(self.source.tokenizer.chat_template)
        written = sorted(self.written_ids or ())
        return [row for row in written if row in added and added[row].special and added[row].content not in template]

    @cached_property
    def _extent(self) -> tuple[int, frozenset[int]] | None:
        if self.prompts.longest_sequence:
            return self.prompts.longest_sequence, frozenset(self.prompts.written_ids)
        # Without stored facts the data is read again, which cannot show what an earlier stage trained.
        if not self._training or run_of_model(Path(self._training.settings.model)):
            return None
        settings, longest, written = self._training.settings, 0, set[int]()
        written.update(free_special_ids(self.source.tokenizer) if settings.new_tokens else ())
        try:
            sources = self._sources()
            if Inputs([of_records("data", each) for each in sources]).changed_since(self._training.inputs):
                return None
            for record in (record for source in sources for record in _usable(source)):
                for length, reply_ids in self._sequences(record):
                    longest = max(longest, length)
                    written.update(reply_ids)
        except RefusedError:
            return None
        longest = min(longest, settings.max_length or longest) + settings.new_tokens
        return (longest, frozenset(written & self.source.tokenizer.added_tokens_decoder.keys())) if longest else None

    def _sequences(self, record: Record) -> Iterator[tuple[int, list[int]]]:
        for side, _ in sides_of(record):
            try:
                if isinstance(side, Conversation) and not side.replies:
                    yield len(self._encoder.prompts([self._writer.asking(side)])[0]), []
                else:
                    for each in self._encoder.sequences(self._writer.turns(side)):
                        yield len(each), each.ids[each.trained].tolist()
            except BadRecordError:
                continue  # The run skipped the record, or it has images.

    def _sources(self) -> list[DataSource]:
        if not self._training:
            return []
        settings = self._training.settings
        return open_sources(settings, None, self.prompts)[: len(settings.data)]

    @cached_property
    def record_cases(self) -> list[Case]:
        """From the first records of each source."""
        try:
            sources = self._sources()
            records = [record for each in sources for record in islice(_usable(each), -(-_RECORDS // len(sources)))]
        except RefusedError as error:
            warn(f"The export is checked on fixed texts alone, and not on the run's records. {error}")
            return []
        return list(filter(None, map(self._case, records)))

    @cached_property
    def fixed_cases(self) -> list[Case]:
        """Texts that tokenizers find hard, under the run's defaults."""
        prompts, cases = self.prompts, []
        before, after = prompts.around_prompt or ("", "")
        for number, text in enumerate(before + each + after for each in _FIXED):
            messages = [prompts.system_message] if prompts.system_message else []
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": _FIXED[0]}]
            place, plain = Place(Path("a fixed text"), 0, number), text + prompts.plain_ending
            fixed = Conversation(place, messages, [len(messages) - 1], prompts.tools, plain)
            cases.append(self._case(replace(fixed, template_args=prompts.template_args)))
        return list(filter(None, cases))

    def _case(self, record: Record) -> Case | None:
        side, place = sides_of(record)[0][0], f"{record.place.path.name}, {record.place}"
        if self._writer.spells_marker(side):
            return None  # Training kept the marker as text, and every engine reads it as a token.
        if isinstance(side, Document):
            turn = Turn(side.text[:_LONGEST_DOCUMENT], "", 0, is_templated=False)
            return Case(place, None, turn.prompt, self._encoder.prompts([turn])[0], []) if turn.prompt.strip() else None
        last = side.replies[-1] if side.replies else len(side.messages)
        asked = replace(side, messages=side.messages[:last], replies=[], prefill="")
        if not asked.messages or asked.messages[-1]["role"] == "assistant":
            return None
        try:
            turn = self._writer.asking(asked)
            replies = self._writer.turns(replace(side, replies=side.replies[-1:], prefill="")) if side.replies else []
        except BadRecordError:
            return None  # The run skipped the record, or it has images.
        reply_ids = [token for each in self._encoder.sequences(replies) for token in each.ids[each.trained].tolist()]
        return Case(place, asked, turn.prompt, self._encoder.prompts([turn])[0], reply_ids) if turn.prompt else None

    @property
    def long_rope_threshold(self) -> int | None:
        """transformers changes LongRoPE's factors past this length. Engines keep one set, chosen by their context."""
        rope = getattr(self.source.config.get_text_config(), "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None

    @property
    def needs_long_factors(self) -> bool:
        return bool(self.long_rope_threshold and (self.longest or 0) > self.long_rope_threshold)

    @property
    def long_rope_problem(self) -> str | None:
        """Why no engine can keep one set of factors."""
        if not (self.needs_long_factors and (threshold := self.long_rope_threshold)):
            return None
        if min((len(case.ids) + len(case.reply_ids) for case in self.record_cases), default=0) > threshold:
            return None
        return (
            f"LongRoPE changes its factors at {threshold:,} tokens, the run has records on both sides of that, "
            "and the engine uses one set for all prompts"
        )


def _usable(source: DataSource) -> Iterator[Record]:
    return (record for record in source.records() if not isinstance(record, BadRow))
