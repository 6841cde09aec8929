"""Where a record's images are: in a column, in a message's parts, or at `<image>` in its text.

A message keeps its text in `content`, and under `images` the places in that text at which its images stand.
"""

import base64
import binascii
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tunefork._data.images.decoding import ImageSource, as_png
from tunefork._data.json_values import parse_embedded_json
from tunefork._data.problems import BadRecordError, kind_of
from tunefork._data.schema.columns import IMAGE_NAMES

PLACEHOLDER = "<image>"
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
# Of the files that are written for images that were given in Python.
WRITTEN_SUFFIX = ".image"
IMAGE_PARTS = ("image", "image_url", "input_image")
# The keys of an object that stands for an image, in the order in which they are tried.
SOURCE_KEYS = ("bytes", "base64", "data", "url", "path", "source", *sorted(IMAGE_NAMES))
# How JPEG, PNG, GIF and WebP begin in base64. A path is never this long.
_BASE64_STARTS, _LONGEST_PATH = ("/9j/4", "/9j/2", "iVBORw0KGgo", "R0lGOD", "UklGR"), 4096
_FILE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*", b"BM")
_ENDINGS = "|".join(map(re.escape, (*IMAGE_SUFFIXES, WRITTEN_SUFFIX)))
# A path, a URL with its query, or a JSON list of them.
_IMAGE_FILE = re.compile(rf'.{{1,{_LONGEST_PATH}}}({_ENDINGS})([?#]\S*)?("\s*\])?', re.IGNORECASE)

_Message = dict[str, Any]


@dataclass(frozen=True)
class Placed:
    offset: int | None
    """In the message's text. None where the message only lists it."""
    source: ImageSource | None
    """None where the record's column holds it."""
    index: int | None = None
    """Which of the column's images, where a part says so."""


def sources_in(value: object, what: str) -> list[ImageSource]:
    """Of a cell or a part, which may hold none, one or several."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "[{", "[]", '{"')):
        value = parse_embedded_json(value, what)
    if isinstance(value, list):
        return [source for each in value for source in sources_in(each, what)]
    if isinstance(value, dict):
        return next(filter(None, (sources_in(value.get(key), what) for key in SOURCE_KEYS)), [])
    if is_pillow_image(value):
        return [as_png(value)]
    if isinstance(value, bytes):
        return [value]
    if value is not None and not isinstance(value, str):
        raise BadRecordError(f"{what} is {kind_of(value)}, but must be an image's path, URL or bytes.")
    return [_source(value.strip(), what)] if value and value.strip() else []


def looks_like_images(value: object) -> bool:
    """Of a cell in a column whose name does not say so."""
    if isinstance(value, list):
        return any(map(looks_like_images, value))
    if isinstance(value, dict):
        return any(map(looks_like_images, value.values()))
    if isinstance(value, bytes):
        return value.startswith(_FILE_STARTS)
    if not isinstance(value, str):
        return is_pillow_image(value)
    text = value.strip()
    return text.startswith(("data:image/", *_BASE64_STARTS)) or bool(_IMAGE_FILE.fullmatch(text))


def _source(text: str, what: str) -> ImageSource:
    scheme = text[:8].lower()
    if scheme.startswith(("http://", "https://")):
        return text
    if scheme.startswith("data:") or text.startswith(_BASE64_STARTS) or len(text) > _LONGEST_PATH:
        try:
            return base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
        except (binascii.Error, ValueError):
            raise BadRecordError(f"{what} is not valid base64.") from None
    if "\0" in text:
        raise BadRecordError(f"{what} is no path, since it has a null character.")
    return Path(unquote(urlsplit(text).path) if scheme.startswith("file://") else os.path.expanduser(text))  # noqa: PTH111


def with_images(messages: list[_Message], given: Sequence[ImageSource] | None, folder: Path) -> list[_Message]:
    """Every image has its place and its source. `given` are the column's, or None if the data has no such column."""
    if given is None and not any("images" in message for message in messages):
        return messages
    messages = [_with_own_placed(message, number) for number, message in enumerate(messages, 1)]
    waiting = list(given or ())
    places = sum(each.source is None for message in messages for each in message.get("images", ()))
    first = next((message for message in messages if message["role"] == "user"), None)
    if waiting and first and not any("images" in message for message in messages):
        first["images"] = [Placed(0, None)] * len(waiting)
    elif places != len(waiting):
        raise BadRecordError(
            f"it has {places} {PLACEHOLDER} placeholders or image parts without a source, and {len(waiting)} images "
            "for them. Give each image one place."
        )
    else:
        waiting = _in_order_of_places(waiting, messages)
    for message in (message for message in messages if "images" in message):
        sources = [waiting.pop(0) if each.source is None else each.source for each in message["images"]]
        message["images"] = [
            replace(each, source=folder / source if isinstance(source, Path) else source)
            for each, source in zip(message["images"], sources, strict=True)
        ]
    return messages


def _in_order_of_places(given: list[ImageSource], messages: list[_Message]) -> list[ImageSource]:
    """Parts may count the column's images from 0 or from 1."""
    places = [each for message in messages for each in message.get("images", ()) if each.source is None]
    indices = [each.index for each in places if each.index is not None]
    if not indices:
        return given
    if len(set(indices)) < len(places):
        raise BadRecordError('its image parts do not each have an "index" of their own. Give all one, or none.')
    return [given[sorted(indices).index(index)] for index in indices]


def _with_own_placed(message: _Message, number: int) -> _Message:
    """A copy, whose placeholders have become places. The images that it lists fill them, or else come first."""
    own: list[Placed] = message.get("images", [])
    if message["role"] == "assistant":
        if own:
            raise BadRecordError(f"message {number} is the assistant's and has an image. A model writes only text.")
        return dict(message)
    listed = [each.source for each in own if each.offset is None]
    pieces = message["content"].split(PLACEHOLDER)
    spots = [len("".join(pieces[:count])) for count in range(1, len(pieces))]
    if listed and spots and len(listed) != len(spots):
        raise BadRecordError(f"message {number} has {len(spots)} {PLACEHOLDER} placeholders and {len(listed)} images.")
    places = [
        (spot + index * len(PLACEHOLDER), 1, Placed(spot, listed[index] if listed else None))
        for index, spot in enumerate(spots)
    ]
    places += [(0, 0, Placed(0, source)) for source in listed if not spots]
    for each in (each for each in own if each.offset is not None):
        at = each.offset or 0
        places.append((at, 0, replace(each, offset=len(message["content"][:at].replace(PLACEHOLDER, "")))))
    placed = [each for *_, each in sorted(places, key=lambda place: place[:2])]
    return {**text_only(message), "content": "".join(pieces), **({"images": placed} if placed else {})}


def sources_of(messages: Sequence[_Message]) -> tuple[ImageSource, ...]:
    return tuple(each.source for message in messages for each in message.get("images", ()))


def text_only(message: _Message) -> _Message:
    return {key: value for key, value in message.items() if key != "images"}


def says_something(message: _Message) -> bool:
    return bool(message["content"].strip()) or "images" in message


def in_parts(message: _Message) -> _Message:
    """As chat templates take a message with images."""

    def parts() -> Iterator[Mapping[str, str]]:
        start = 0
        for stop in (*(each.offset for each in message.get("images", ())), None):
            if (text := message["content"][start:stop]) or "images" not in message:
                yield {"type": "text", "text": text}
            if stop is not None:
                yield {"type": "image"}
                start = stop

    return {**text_only(message), "content": list(parts())}


def without_bytes(value: Any) -> Any:
    """For the columns that rewards are given and `predict` writes back."""
    if isinstance(value, dict):
        return {key: without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_bytes, value))
    return "<image data>" if isinstance(value, bytes) or is_pillow_image(value) else value


def is_pillow_image(value: object) -> bool:
    return hasattr(value, "getbands")
