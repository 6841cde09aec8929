"""A model's image processor, and the images that it has been given."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from tunefork._core.errors import RefusedError, RunFailedError, first_line
from tunefork._core.sequences import Image
from tunefork._data.images.decoding import ImageSource, as_png, decode, fetch, pillow, read_file
from tunefork._data.images.families import FAMILIES
from tunefork._data.problems import BadRecordError

IMAGE_SETTINGS, SETTINGS = "preprocessor_config.json", "processor_config.json"
_REMEMBERED = 4096
# The records that ask about one image usually follow each other.
_FETCHED_KEPT = 8
_PROBE_SIZE = 96, 64


class _Measure(NamedTuple):
    text: str
    tokens: int
    patches: int
    grid: tuple[int, ...]


class ImageProcessor:
    """Nothing is loaded until the first image. It finds an image by its id while a store or a caller holds it."""

    def __init__(self, config: Any, files: dict[str, Any], tokenizer: Any, bound: int | None, fetches: bool) -> None:
        """`files` has the contents of the processor's two files, by their names."""
        self.family = FAMILIES[config.model_type]
        self.token_id: int = config.image_token_id
        self.is_in_use = False
        """Some record has an image, so the model needs its tower."""
        self._config, self._files, self._tokenizer = config, files, tokenizer
        self._bound, self._fetches = bound or 0, fetches
        self._own = files[SETTINGS].get("image_processor") or files[IMAGE_SETTINGS]
        self._held: WeakValueDictionary[int, Image] = WeakValueDictionary()
        self._finders: list[Callable[[int], Image | None]] = [self._held.get]
        self._sizes: dict[int, tuple[int, int]] = {}
        self._measure, self._processor = lru_cache(_REMEMBERED)(self._measure_anew), lru_cache(self._build)
        self._fetch = lru_cache(_FETCHED_KEPT)(fetch)
        if bound:
            self._settings(bound)  # For its refusals.

    @property
    def identity(self) -> list[Any]:
        """All that decides an image's tokens."""
        return [self._config.to_dict().get("vision_config"), self.token_id, self._files, self._bound, self._fetches]

    def open(self, source: ImageSource) -> Image:
        """Decodes it, so that a broken one shows before training."""
        try:
            if isinstance(source, str):
                if not self._fetches:
                    raise BadRecordError("is a URL, and none is fetched without --fetch-images.")
                return self._open(self._fetch(source), self._bound)
            return self._open(source, self._bound)
        except BadRecordError as error:
            name = f"of {len(source):,} bytes" if isinstance(source, bytes) else f"{source!s:.300}"
            raise type(error)(f"the image {name} {error}") from None

    def expand(self, prompt: str, images: Sequence[Image]) -> str:
        """The chat template writes one token for each image. The processor says what stands in its place."""
        token = self._processor(self._bound).image_token
        pieces = prompt.split(token)
        if len(pieces) <= len(images):
            raise BadRecordError("the chat template leaves out an image. Give another with --chat-template FILE.")
        if len(pieces) > len(images) + 1 or any(self._token in piece for piece in pieces):
            raise BadRecordError(f"its text spells the model's own token for an image, {token}. Remove that.")
        return "".join(piece + self._text_of(image) for piece, image in zip(pieces, images, strict=False)) + pieces[-1]

    def search_also(self, find: Callable[[int], Image | None]) -> None:
        self._finders.append(find)
        self.is_in_use = True

    def find(self, image_id: int) -> Image:
        return next(image for find in self._finders if (image := find(image_id)))

    def within(self, ids: NDArray[Any]) -> Iterator[Image]:
        """The images of a row of ids, in order."""
        own, start = ids[ids < 0], 0
        while start < len(own):
            yield (image := self.find(int(own[start])))
            start += image.tokens

    def token_ids(self, ids: NDArray[Any]) -> NDArray[Any]:
        """As the model's own processor gives them."""
        return np.where(ids < 0, self.token_id, ids)

    def pixels(self, image: Image) -> dict[str, NDArray[Any]]:
        """What the tower takes."""
        try:
            content = read_file(image.source) if isinstance(image.source, Path) else image.source
            if _id_of(content, image.bound) != image.id:
                raise BadRecordError("has changed since the data was read.")
        except BadRecordError as error:
            raise RunFailedError(f"The image {image.source!s} {error} Put the original back.") from None
        return self._process(decode(content), image.bound)

    @cached_property
    def probe(self) -> tuple[Image, NDArray[Any]]:
        """For the start-up checks: an image that costs the tower little, and the ids that stand for it."""
        noise = np.random.RandomState(0).randint(0, 256, (*_PROBE_SIZE[::-1], 3), dtype=np.uint8)
        image = self._open(as_png(pillow().fromarray(noise)), getattr(self._config.vision_config, "image_size", 128))
        ids = np.array(self._tokenizer.encode(self._text_of(image), add_special_tokens=False))
        return image, np.where(ids == self.token_id, image.id, ids)

    def save(self, folder: Path) -> None:
        """With --image-size in it, so that transformers alone gives the tokens that were trained."""
        for name, content in self._files.items() if self._own else ():
            if name == IMAGE_SETTINGS or "image_processor" in content:
                own = self._settings(self._bound)
                content = own if name == IMAGE_SETTINGS else content | {"image_processor": own}
            if self._files[name]:
                (folder / name).write_text(json.dumps(content, indent=2) + "\n")

    def _open(self, source: Path | bytes, bound: int) -> Image:
        content = read_file(source) if isinstance(source, Path) else source
        image_id = _id_of(content, bound)
        if image_id not in self._sizes:
            if len(self._sizes) >= _REMEMBERED:
                self._sizes.clear()
            self._sizes[image_id] = decode(content).size
        width, height = self._sizes[image_id]
        _, tokens, patches, grid = self._measure((width, height), bound)
        self.is_in_use = True
        return self._held.setdefault(image_id, Image(image_id, source, bound, width, height, tokens, patches, grid))

    def _text_of(self, image: Image) -> str:
        return self._measure((image.width, image.height), image.bound).text

    def _measure_anew(self, size: tuple[int, int], bound: int) -> _Measure:
        """It depends on the size alone."""
        try:
            inputs = self._process(pillow().new("RGB", size), bound)
        except ValueError as error:
            raise BadRecordError(f"does not suit the model's processor: {first_line(error).rstrip('.')}.") from None
        text, vision = self._processor(bound).replace_image_token(inputs, image_idx=0), self._config.vision_config
        patch = 3 * vision.patch_size**2 * getattr(vision, "temporal_patch_size", 1)
        grid = tuple(inputs["image_grid_thw"][0].tolist()) if "image_grid_thw" in inputs else (0, 0, 0)
        return _Measure(text, text.count(self._token), inputs["pixel_values"].size // patch, grid)

    def _process(self, decoded: Any, bound: int) -> dict[str, NDArray[Any]]:
        processor = self._processor(bound)
        options = getattr(processor, "images_kwargs", None) or {}
        inputs = processor.image_processor([[decoded]], **options | {"return_tensors": None})
        return {name: np.asarray(value) for name, value in inputs.items()}

    @cached_property
    def _token(self) -> str:
        return self._tokenizer.convert_ids_to_tokens(self.token_id)

    def _settings(self, bound: int) -> dict[str, Any]:
        if not self._own:
            raise RefusedError(f"The model has no {IMAGE_SETTINGS}. Save its processor into the same folder.")
        return {**self._own, **(self.family.bounded(bound, self._own, self._config) if bound else {})}

    @cached_property
    def _spare_tokenizer(self) -> Any:
        """A processor may add to its tokenizer's special tokens."""
        return deepcopy(self._tokenizer)

    def _build(self, bound: int) -> Any:
        return self.family.build(deepcopy(self._settings(bound)), self._files[SETTINGS], self._spare_tokenizer)


def content_id(image: Image) -> int:
    """The same under any --image-size."""
    if not image.bound:
        return image.id
    return _id_of(read_file(image.source) if isinstance(image.source, Path) else image.source, 0)


def _id_of(content: bytes, bound: int) -> int:
    return -1 - (int.from_bytes(hashlib.sha256(b"%d " % bound + content).digest()[:8]) >> 1)
