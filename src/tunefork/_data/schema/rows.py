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
    image_number,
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
from tunefork._data.schema.messages import (
    as_usual_transcript,
    parse_table_cell,
    parsed_if_json,
    refuse_media,
    spells_messages,
)
from tunefork._data.schema.nesting import (
    Values,
    column_named,
    fields_beside,
    fill_template,
    instances_of,
    root_of,
    value_at,
)
from tunefork._data.schema.reading import EVERY_NAME, Reading
from tunefork._data.schema.records import Conversation, Document, Prompt, Record, sides_of, with_context, with_each_side
from tunefork._data.schema.shapes import read_prompt, read_record
from tunefork._data.schema.unread import is_metadata, refuse_unread_columns, refuse_unread_in_calls

# As Excel, LibreOffice and Google Sheets write them, in English and in some other languages.
_ERROR_CELL = re.compile(
    r"#(N/[ADB]|NV|GETTING_DATA)|Err:\d{3}|#[¡¿]?(DIV/0|VALUE|REF|NAME|NUM|NULL|SPILL|CALC|ERROR|FIELD|BLOCKED|CONNECT"
    r"|BUSY|UNKNOWN|UNCALCULATED|WERT|BEZUG|ZAHL|VALEUR|NOM|NOMBRE|NUL|VALOR|VALORE|NOME|RIF|NULO)[!?]"
)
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
        """A column that cannot be told apart or left out refuses the file; all else is a `BadRecordError`."""
        reading, row = self._reading, dict(values)
        names = self._reach_into(values)
        with refusing_at(place):
            image_columns = self._image_columns(place, values)
        unseen = {name for name in names if plain_name(name) in IMAGE_NAMES and reading.image_column}
        unseen |= set(filter(reading.unused.spells_out, names))
        names = tuple(name for name in names if name not in {*image_columns, *unseen} - self._text_names)
        if self.layout is None:
            with refusing_at(place):
                self.layout = self._choose_first(names, has_images=bool(image_columns))
        layout = self._choose(names)
        if reading.needs_answer and layout.shape is PROMPT:
            layout = replace(layout, has_prefills=False)
        self._note_unused(place, values, layout, image_columns)
        self._refuse_error_cells(row, layout)
        self._read_cells(values, layout)
        is_prompt = self._chooser.as_prompts or layout.shape is PROMPT
        record = read_prompt(place, values, layout, reading) if is_prompt else read_record(place, values, layout)
        if isinstance(record, Prompt):
            record = replace(record, row=row)
        given = self._sources(values, image_columns)
        with refusing_at(place):
            self._refuse_unread(record, values, names, layout, has_images=bool(given))
        if not given and self._is_prompt_constant and reading.model_takes_images:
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
                refuse_unread_in_calls(side, reading)
                self._refuse_placeholders(side)
        if isinstance(record, Document) and reading.system:
            self._warn(f"{place.path} holds plain text, which takes no --system message.")
        if reading.unused.listed:
            record = with_each_side(record, lambda side: replace(side, unused_keys=reading.unused))
        system = {"role": reading.system_role, "content": reading.system} if reading.system is not None else None
        return with_context(record, system, self._template_args(values), reading.tools, reading.default_tools)

    def parsed_only_in_tables(self, given: Values, read: Values) -> Values:
        """The cells of messages that `record` has parsed in `read`, and that would stay text in another format."""
        parsed = (name for name, cell in given.items() if isinstance(cell, str) and not isinstance(read[name], str))
        verbatim = self._reading.verbatim
        return {
            name: read[name] for name in parsed if name in verbatim or not spells_messages(given[name], "completion")
        }

    def _refuse_unread(
        self, record: Record, values: Values, names: tuple[str, ...], layout: Layout, has_images: bool
    ) -> None:
        reading, as_prompts = self._reading, self._chooser.as_prompts
        read = {*layout.columns.values(), layout.answer_beside_messages if as_prompts else None}
        unread = {
            name: values[name]
            for name in names
            if name not in read and name not in reading.unused and plain_name(name) != TEMPLATE_ARGS
        }
        is_named = bool(reading.text_columns or reading.prompt_template)
        has_images = has_images or bool(unread and sources_of(getattr(sides_of(record)[0][0], "messages", ())))
        for name in [name for name in unread if looks_like_images(unread[name])]:
            del unread[name]
            # A name such as `source` may only say where the text came from.
            may_matter = not is_metadata(name) or (reading.model_takes_images and not has_images)
            if may_matter and not reading.image_column and (reading.model_takes_images or not is_named):
                raise BadRecordError(
                    f"{name!r} seems to hold images, and would not be read. Add {reading.option_with('images', name)}, "
                    f"or to go without them, {reading.option_with('unused', name)}"
                )
        # Without a reply, the refusal that follows names the column that may hold one.
        if unread and not is_named and (as_prompts or layout.shape is not PROMPT):
            refuse_unread_columns(record, unread, layout, reading, as_prompts)

    def _refuse_error_cells(self, row: Values, layout: Layout) -> None:
        for name in (*layout.columns.values(), *self._fields) if self._is_table else ():
            column = column_named(name, row)
            if column and _ERROR_CELL.fullmatch(row[column].strip()) and column not in self._reading.verbatim:
                raise BadRecordError(
                    f"{column!r} is the spreadsheet error {row[column].strip()}. Fix its formula and save the file "
                    f"again, or if that text is meant, add {self._reading.option_with('verbatim', column)}"
                )

    def _image_columns(self, place: Place, values: Values) -> list[str]:
        reading, named = self._reading, self._reading.image_column
        # For a text model, naming the other columns leaves the images out.
        if named == "none" or (reading.text_columns and not (named or reading.model_takes_images)):
            found = []
        elif named:
            found = [column] if (column := column_named(named, values)) else []
        else:
            usual = image_names_in(place.path)
            free = (name for name in values if name not in self._asked and not reading.unused.spells_out(name))
            found = [name for name in free if plain_name(name) in usual or image_number(name) is not None]
        self._has_image_column |= bool(found)
        self.lacks_named_images = named not in (None, "none") and not self._has_image_column
        if self._is_prompt_constant and not self._has_image_column and reading.model_takes_images is False:
            raise BadRecordError(_NOTHING_ASKED)
        return found

    def _refuse_placeholders(self, side: Conversation) -> None:
        reading = self._reading
        if not reading.model_takes_images or reading.image_column == "none" or EVERY_NAME in reading.verbatim:
            return
        if any(PLACEHOLDER in message["content"] for message in side.messages if message["role"] == "user"):
            raise BadRecordError(
                f"it has {PLACEHOLDER} and no image column. Name the column with --columns images=NAME, "
                f"or to read {PLACEHOLDER} as text, add {reading.option_with('images', 'none')}"
            )

    def _sources(self, values: Values, columns: list[str]) -> list[ImageSource] | None:
        """None until a record of the file has shown an image column. Numbered columns follow the plain one."""
        filled = {name: sources for name in columns if (sources := sources_in(values[name], repr(name)))}
        by_number: dict[int, list[str]] = {}
        for name in filled:
            by_number.setdefault(-1 if (number := image_number(name)) is None else number, []).append(name)
        if rivals := next((names for names in by_number.values() if len(names) > 1), None):
            choices = " or ".join(columns_option({"images": name}) for name in rivals)
            raise BadRecordError(f"each of {listed(rivals)} could hold the images. Choose with {choices}")
        sources = [source for number in sorted(by_number) for source in filled[by_number[number][0]]]
        return sources if self._has_image_column else None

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
            is_image = kind in IMAGE_NAMES or image_number(kind) is not None
            if self._reading.model_takes_images is not None if is_image else kind in MEDIA:
                self._warn(f"{place.path}: {name!r} is not read, so the model sees the text without its media.")

    def _read_cells(self, values: Values, layout: Layout) -> None:
        _restore_transcripts(values, layout, has_own_prompt=not self._reading.prompt_template)
        for role, column in layout.columns.items():
            if role == "prompt" and self._reading.prompt_template:
                continue
            if role not in ("prompt", "completion", "chosen", "rejected") or not isinstance(values[column], str):
                continue
            if self._is_table or (spells_messages(values[column], role) and column not in self._reading.verbatim):
                values[column] = parse_table_cell(values[column], column)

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
