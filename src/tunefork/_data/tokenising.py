"""One pass over a source: render, tokenise, cut or split, and store, with an account of each loss."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tunefork._core.errors import RefusedError
from tunefork._core.phases import phase
from tunefork._core.sequences import TEXT_TAKES
from tunefork._data.cache import cached_store, tokenizer_digest
from tunefork._data.forms import FORMS, EncoderPairs, Options, Written
from tunefork._data.images.decoding import ImageSource
from tunefork._data.images.processor import ImageProcessor, content_id
from tunefork._data.keys import wording_of
from tunefork._data.problems import BadRecordError, BadRow, PassingError
from tunefork._data.schema.images import says_something, sources_of
from tunefork._data.schema.messages import SYSTEM_ROLES
from tunefork._data.schema.records import Conversation, Document, Record, sides_of
from tunefork._data.source_pass import SourcePass
from tunefork._data.sources import DataSource
from tunefork._data.store import Store, StoreWriter
from tunefork._data.templates.rendering import ChatTemplateError
from tunefork._data.templates.turns import Turn
from tunefork._data.text_examples import TextPass
from tunefork._data.words import clipped

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_RECORDS_PER_BATCH = 256
# Ends a batch of long records early: the tokenizer holds over 100 bytes for each token.
_CHARACTERS_PER_BATCH = 1 << 20
_BYTES_LIKE_A_CHARACTER = 32


class Tokeniser:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Collection[int],
        options: Options,
        processor: ImageProcessor | None = None,
    ) -> None:
        self._arguments, self._processor = (tokenizer, stop_ids, options, processor), processor
        # Taken once and first, since a call can change a tokenizer's padding and truncation.
        self._identity = [tokenizer_digest(tokenizer), sorted(stop_ids), asdict(options)]

    def store(self, source: DataSource) -> Store:
        """The source's examples, from the cache if they are there."""
        source.read_for(model_takes_images=bool(self._processor))
        identity = [source.fingerprint(), asdict(source.reading), *self._identity]
        if self._processor:
            # The same file names other images in another folder.
            identity += [self._processor.identity, [path.absolute() for path in source.paths or [Path()]]]
        store = cached_store(identity, partial(self._fill, source))
        if self._processor and len(store.images):
            self._processor.search_also(store.images.find)
        return store

    def _fill(self, source: DataSource, folder: Path) -> None:
        store, (tokenizer, _, options, _) = StoreWriter(folder), self._arguments
        is_for_a_head = options.form in TEXT_TAKES
        one_pass = (
            TextPass(source, store, tokenizer, options) if is_for_a_head else _Pass(source, store, *self._arguments)
        )
        with phase(f"tokenising {short_name(source)}, record", count_done=lambda: one_pass.account.rows):
            one_pass.run()


def short_name(source: DataSource) -> str:
    return Path(source.name).name if Path(source.name).is_absolute() else source.name


class _Rendered(NamedTuple):
    record: Record
    # For each of the record's sides.
    turns: list[Written]


class _Pass(SourcePass):
    def __init__(
        self,
        source: DataSource,
        store: StoreWriter,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Collection[int],
        options: Options,
        processor: ImageProcessor | None,
    ) -> None:
        super().__init__(source, store, options)
        self._form = (EncoderPairs if options.has_head else FORMS[options.form])(
            tokenizer, stop_ids, options, processor
        )
        self._added_ids = set(tokenizer.added_tokens_decoder)

    def run(self) -> None:
        account = self.account
        already_said = set(self._source.warnings)
        for batch in _batches(self._rendered()):
            texts = [turn for each in batch for side in each.turns for turn in side if isinstance(turn, Turn)]
            encoded = iter(self._form.encode(texts))
            entries = []
            for record, turns in batch:
                sides = [[next(encoded) if isinstance(each, Turn) else each for each in side] for side in turns]
                place = self._where(record.place)
                wording = wording_of(record, list(map(content_id, getattr((turns[0] or [None])[-1], "images", ()))))
                found = self._form.entries(record, place, sides, partial(account.note, place=place))
                keys, prompt = wording.keys(), (clipped("\n".join(wording.prompt)), wording.image_key)
                entries += [entry._replace(keys=keys, prompt=prompt) for entry in found[:1]]
                entries += [entry._replace(keys=keys) for entry in found[1:]]
            self._store.add(entries, {image.id: image for turn in texts for image in turn.images})
        account.highest_id = max(self._store.used_ids, default=0)
        account.added_ids = self._store.used_ids & self._added_ids
        account.written_ids = self._store.trained_ids & self._added_ids
        account.stop_ids = self._form.stop_ids
        account.chat_template = self._form.writer.chat_template
        account.notes = self._form.writer.notes() + [each for each in self._source.warnings if each not in already_said]
        margins = {} if self._options.form == "whole_pairs" else self._source.margin_columns
        account.unused_columns = list(self._source.unused_columns | margins)
        self._store.finish(account)

    def _rendered(self) -> Iterator[_Rendered]:
        for record in self._source.records(as_prompts=self._options.form == "prompts"):
            self.account.rows += 1
            if isinstance(record, BadRow):
                self._reject(record)
                continue
            sides = sides_of(record)
            self._store.images.watch(source for side, _ in sides for source in _images_of(side))
            try:
                turns = [self._form.write(side) for side, _ in sides]
                self._form.check(record)
                for side, _ in sides if all(turns) else ():
                    self._form.writer.refuse_losses(side)
            except BadRecordError as error:
                if isinstance(error, ChatTemplateError) and error.is_absent and not self._options.skip_bad_rows:
                    raise RefusedError(str(BadRow(record.place, str(error)))) from None
                self._reject(BadRow(record.place, str(error)))
                self.account.may_differ_next_time |= isinstance(error, PassingError)
                continue
            if any(self._form.writer.spells_marker(side) for side, _ in sides):
                self.account.note("spells_marker", self._where(record.place))
            if all(turns) and any(_has_empty_question(side) for side, _ in sides):
                self.account.note("empty_prompt", self._where(record.place))
            for side, _ in sides:
                if isinstance(side, Conversation) and all(turns):
                    self.account.note_context(_context_of(side))
            yield _Rendered(record, turns)


def _context_of(side: Conversation) -> dict[str, Any]:
    """What surrounds a record's own words. Whatever all records share becomes a default of the run."""
    first = side.messages[0]
    is_system = first["role"] in SYSTEM_ROLES and not sources_of([first])
    return {
        "system": {"role": first["role"], "content": first["content"]} if is_system else None,
        "tools": side.tools or None,
        "template_args": side.template_args,
        "plain_ending": "\n" if side.plain_prompt == first["content"] + "\n" else "",
    }


def _has_empty_question(side: Document | Conversation) -> bool:
    """This happens where a spreadsheet's merged cells were exported."""
    messages = side.messages if isinstance(side, Conversation) else []
    return any(message["role"] == "user" and not says_something(message) for message in messages)


def _images_of(side: Document | Conversation) -> tuple[ImageSource, ...]:
    return sources_of(side.messages) if isinstance(side, Conversation) else ()


def _batches(records: Iterable[_Rendered]) -> Iterator[list[_Rendered]]:
    batch, characters = [], 0
    for record in records:
        batch.append(record)
        characters += sum(len(turn) for side in record.turns for turn in side)
        # The batch holds the bytes of the images that the data itself holds.
        images = (image for side in record.turns for turn in side[-1:] for image in getattr(turn, "images", ()))
        characters += sum(
            len(image.source) // _BYTES_LIKE_A_CHARACTER for image in images if type(image.source) is bytes
        )
        if len(batch) == _RECORDS_PER_BATCH or characters >= _CHARACTERS_PER_BATCH:
            yield batch
            batch, characters = [], 0
    yield batch
