"""From the rows of one file to records."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tunefork._config.types import read_template_args
from tunefork._data.images.decoding import ImageSource
from tunefork._data.problems import BadRecordError, Place, kind_of, refusing_at
from tunefork._data.schema.columns import (
    IMAGE_NAMES,
    MEDIA,
    PROMPT,
    ROLE_OF_NAME,
    TEMPLATE_ARGS,
    ColumnChooser,
    Layout,
    columns_option,
    image_names_in,
    listed,
    plain_name,
)
from tunefork._data.schema.images import (
    PLACEHOLDER,
    looks_like_images,
    sources_in,
    sources_of,
    with_images,
    without_bytes,
)
from tunefork._data.schema.messages import as_usual_transcript, parse_table_cell, parsed_if_json, refuse_media
from tunefork._data.schema.nesting import (
    Values,
    column_named,
    fields_beside,
    fill_template,
    instances_of,
    root_of,
    value_at,
)
from tunefork._data.schema.reading import Reading
from tunefork._data.schema.records import Conversation, Document, Prompt, Record, sides_of, with_context, with_each_side
from tunefork._data.schema.shapes import read_prompt, read_record

_SPELLED_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"\s*:')
_MAX_UNUSED = 100
_NOTHING_ASKED = "--prompt-template names no column, as 'Review: {text}' does, and there is no image."


class RowReader:
    def __init__(self, reading: Reading, as_prompts: bool, is_table: bool, warn: Callable[[str], None]) -> None:
        self._reading, self._is_table, self._warn = reading, is_table, warn
        self._chooser = ColumnChooser(reading.text_columns, as_prompts)
        self._asked, self._fields = reading.asked, reading.template_fields
        self._named = reading.named_columns
        self._has_image_column = False
        self._is_prompt_constant = bool(reading.prompt_template) and not self._fields
        self._text_names = set(reading.text_columns.values())
        self._judged: set[tuple[str, ...]] = set()
        self.layout: Layout | None = None
        """That of the first record."""
        self.unused: dict[str, None] = {}
        self.margin_column: str | None = None
        self.lacks_named_images = False
        """No record so far has had the column that --columns names for images."""

    def split(self, row: object) -> Iterator[Values | BadRecordError]:
        """The values of each record that the row holds, or what is wrong with it."""
        if isinstance(row, BadRecordError):
            yield row
        elif not isinstance(row, dict):
            yield BadRecordError(f"the record is {kind_of(row)}, but must be an object with named columns.")
        else:
            try:
                yield from instances_of(row, self._asked, self._reading.text_columns)
            except BadRecordError as error:
                yield error

    def record(self, place: Place, values: Values) -> Record:
        """Columns that cannot be told apart refuse the file; all else is a `BadRecordError`."""
        row = dict(values)
        names = self._reach_into(values)
        with refusing_at(place):
            image_columns = self._image_columns(place, values)
        unseen = {name for name in names if plain_name(name) in IMAGE_NAMES and self._reading.image_column}
        names = tuple(name for name in names if name not in {*image_columns, *unseen} - self._text_names)
        if self.layout is None:
            with refusing_at(place):
                self.layout = self._choose_first(names, has_images=bool(image_columns))
        layout = self._choose(names)
        if self._reading.needs_answer and layout.shape is PROMPT:
            layout = replace(layout, has_prefills=False)
        self._note_unused(place, values, layout, image_columns)
        self._read_cells(place, values, layout)
        read = read_prompt if self._chooser.as_prompts or layout.shape is PROMPT else read_record
        record = read(place, values, layout)
        if isinstance(record, Prompt):
            record = replace(record, row=row)
        given = self._sources(values, image_columns)
        if not given and self._is_prompt_constant and self._reading.model_takes_images:
            raise BadRecordError(_NOTHING_ASKED)
        record = self._with_images(record, given)
        if layout.shape is PROMPT and isinstance(record, Prompt) and record.conversation.prefill:
            self._warn(
                f"{place.path}: a prompt ends with the assistant's message, which the model will continue. "
                f"If that is its answer, add {columns_option({'messages': layout.columns['prompt']})}"
            )
        for side, _ in sides_of(record):
            if isinstance(side, Conversation):
                refuse_media(side.messages)
                self._warn_of_placeholders(side)
        if isinstance(record, Document) and self._reading.system:
            self._warn(f"{place.path} holds plain text, which takes no --system message.")
        reading = self._reading
        system = {"role": reading.system_role, "content": reading.system} if reading.system is not None else None
        return with_context(record, system, self._template_args(values), reading.tools, reading.default_tools)

    def _image_columns(self, place: Place, values: Values) -> list[str]:
        reading, named = self._reading, self._reading.image_column
        # For a text model, naming the other columns leaves the images out.
        if named == "none" or (reading.text_columns and not (named or reading.model_takes_images)):
            found = []
        elif named:
            found = [column] if (column := column_named(named, values)) else []
        else:
            usual = image_names_in(place.path)
            found = [name for name in values if plain_name(name) in usual and name not in self._asked]
        self._has_image_column |= bool(found)
        self.lacks_named_images = named not in (None, "none") and not self._has_image_column
        if self._is_prompt_constant and not self._has_image_column and reading.model_takes_images is False:
            raise BadRecordError(_NOTHING_ASKED)
        return found

    def _warn_of_placeholders(self, side: Conversation) -> None:
        asked = (message["content"] for message in side.messages if message["role"] == "user")
        if self._reading.model_takes_images and any(PLACEHOLDER in text for text in asked):
            self._warn(
                f"{side.place.path}: a record has {PLACEHOLDER} and no image column, so it is read as text alone. "
                "Name the column with --columns images=NAME, and give it to every record."
            )

    def _sources(self, values: Values, columns: list[str]) -> list[ImageSource] | None:
        """None until a record of the file has shown an image column."""
        filled = {name: sources for name in columns if (sources := sources_in(values[name], repr(name)))}
        if len(filled) > 1:
            choices = " or ".join(columns_option({"images": name}) for name in filled)
            raise BadRecordError(f"each of {listed(list(filled))} could hold the images. Choose with {choices}")
        return next(iter(filled.values()), []) if self._has_image_column else None

    def _with_images(self, record: Record, given: list[ImageSource] | None) -> Record:
        if isinstance(record, Document):
            if given:
                option = columns_option({"completion": record.column})
                raise BadRecordError(
                    f"a caption needs a prompt, as in {option} --prompt-template 'Describe the image.', or to train "
                    "on the text alone, add --columns images=none."
                )
            return record

        def changed(side: Conversation) -> Conversation:
            messages = with_images(side.messages, given, side.place.path.absolute().parent)
            return (
                side
                if messages is side.messages or not sources_of(messages)
                else replace(side, messages=messages, plain_prompt=None)
            )

        record = with_each_side(record, changed)
        if isinstance(record, Prompt) and sources_of(messages := record.conversation.messages):
            text = None if record.text is None else messages[-1]["content"]
            return replace(record, text=text, columns=without_bytes(record.columns), row=without_bytes(record.row))
        return record

    def _reach_into(self, values: Values) -> tuple[str, ...]:
        """Adds a column for each path and for the template's prompt. Gives the columns that may play a role."""
        if not self._asked and not self._reading.prompt_template:
            return tuple(values)
        paths = [name for name in self._named if not column_named(name, values) and root_of(name, values)]
        spent = {root_of(name, values) for name in (*paths, *self._fields)}
        found = {path: value_at(path, values) for path in paths}
        if template := self._reading.prompt_template:
            if "prompt" in values and "prompt" not in spent:
                self._warn(
                    "The data has a column 'prompt', which is not used, since --prompt-template makes the prompt."
                )
            found["prompt"] = fill_template(template, values)
            spent |= {name for name in values if ROLE_OF_NAME.get(plain_name(name)) == "prompt"}
        spent -= {column_named(name, values) for name in self._named} | found.keys()
        values |= found
        return tuple(name for name in values if name not in spent)

    def _choose_first(self, names: tuple[str, ...], has_images: bool) -> Layout:
        try:
            return self._choose(names)
        except BadRecordError as error:
            if not has_images or self._reading.prompt_template:
                raise
            raise BadRecordError(
                f"{str(error).rstrip('.')}. To ask the same of every image, give that as --prompt-template."
            ) from None

    def _choose(self, names: tuple[str, ...]) -> Layout:
        layout = self._chooser.layout(names)
        if self._reading.prompt_template and (layout.columns.get("prompt") != "prompt" or "messages" in layout.columns):
            raise BadRecordError(
                "--prompt-template makes a prompt, and the record has its own in messages, in text or by --columns. "
                "Name only the reply, as in --columns completion=NAME, or give this source the template ''."
            )
        return layout

    def _note_unused(self, place: Place, values: Values, layout: Layout, image_columns: list[str]) -> None:
        if (names := tuple(values)) in self._judged or len(self.unused) >= _MAX_UNUSED:
            return
        self._judged.add(names)
        self.margin_column = self.margin_column or layout.columns.get("margin")
        used = {*layout.columns.values(), *(column_named(name.partition(".")[0], values) for name in self._asked)}
        used |= {*image_columns, *(root_of(name, values) for name in self._asked)}
        used |= {layout.answer_beside_messages} if self._chooser.as_prompts else set()
        used |= {column_named(TEMPLATE_ARGS, values)}
        self.unused |= dict.fromkeys(name for name in names if name not in used)
        self.unused |= dict.fromkeys(fields_beside(self._asked, values))
        if (label := layout.unread_label) and not self._chooser.as_prompts:
            self._warn(f"{place.path}: {label!r} is not read, so any replies that it marks as bad are used too.")
        for name in self.unused:
            kind = plain_name(name).rpartition(".")[2]
            if kind in MEDIA and not (kind in IMAGE_NAMES and self._reading.model_takes_images is None):
                self._warn(f"{place.path}: {name!r} is not read, so the model sees the text without its media.")
            elif self._reading.model_takes_images and looks_like_images(values.get(name)):
                option = columns_option({"images": name})
                self._warn(f"{place.path}: {name!r} seems to hold images, and is not read without {option}")

    def _read_cells(self, place: Place, values: Values, layout: Layout) -> None:
        _restore_transcripts(values, layout, has_own_prompt=not self._reading.prompt_template)
        for role, column in layout.columns.items():
            if role == "prompt" and self._reading.prompt_template:
                continue
            if role not in ("prompt", "completion", "chosen", "rejected") or not isinstance(values[column], str):
                continue
            if self._is_table:
                values[column] = parse_table_cell(values[column], column)
            elif _SPELLED_MESSAGES.match(values[column]):
                # Unlike a table, this format could have held a list, so the text may be meant.
                self._warn(f"{place.path}: {column!r} holds messages written as JSON text, and is read as text.")

    def _template_args(self, values: Values) -> dict[str, Any] | None:
        column = column_named(TEMPLATE_ARGS, values)
        own = (parsed_if_json(values[column], repr(column)) if column else None) or {}
        if not isinstance(own, dict):
            raise BadRecordError(f"{column!r} is {kind_of(own)}, but must be an object.")
        try:
            read_template_args(own)
        except ValueError as error:
            raise BadRecordError(f"{column!r} cannot be used: {error}.") from None
        return {**(self._reading.template_args or {}), **own} or None


def _restore_transcripts(values: Values, layout: Layout, has_own_prompt: bool) -> None:
    columns = layout.columns
    for role in columns.keys() & ({"prompt", "messages"} if has_own_prompt else ()):
        values[columns[role]] = as_usual_transcript(values[columns[role]], is_prompt=role == "prompt")
    if "chosen" in columns:
        sides = {columns[role]: as_usual_transcript(values[columns[role]], False) for role in ("chosen", "rejected")}
        openings = {str(side).partition("\n\nAssistant:")[0] for side in sides.values()}
        prompt = values[columns["prompt"]] if "prompt" in columns else None
        # Otherwise they are replies that happen to be dialogues.
        if len(openings) == 1 and (not isinstance(prompt, str) or prompt.strip() in str(sides[columns["chosen"]])):
            values |= sides
