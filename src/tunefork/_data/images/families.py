"""The model families whose images are read, and what differs between their processors.

transformers' own processors cannot be loaded whole without torchvision, which does not import beside every build of
torch. So each is put together here, from its Pillow image processor and with nothing for video.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any

from tunefork._core.errors import RefusedError

Settings = Mapping[str, Any]


def _in_tiles(side: int, own: Settings, config: Any) -> Settings:
    return {"size": {"longest_edge": side}, "do_image_splitting": side > config.vision_config.image_size}


def _by_area(side: int, own: Settings, config: Any) -> Settings:
    least = min(side**2, own.get("min_pixels") or own["size"]["shortest_edge"])
    return {"size": {"shortest_edge": least, "longest_edge": side**2}, "min_pixels": None, "max_pixels": None}


def _by_longest_side(side: int, own: Settings, config: Any) -> Settings:
    return {"size": {"longest_edge": min(side, config.vision_config.image_size)}}


def _fixed(side: int, own: Settings, config: Any) -> Settings:
    if side < (only := config.vision_config.image_size):
        raise RefusedError(f"{config.model_type} sees every image at {only} pixels, so --image-size cannot be lower.")
    return {}


@dataclass(frozen=True)
class Family:
    image_processor: str
    processor: str
    # The image processor's settings that give an --image-size.
    bounded: Callable[[int, Settings, Any], Settings]
    # The tokens of an image attend to each other in both directions.
    is_bidirectional: bool = False

    def build(self, image_settings: Settings, settings: Settings, tokenizer: Any) -> Any:
        import transformers

        image_processor = getattr(transformers, f"{self.image_processor}Pil").from_dict(dict(image_settings))
        if self.processor == "PixtralProcessor":
            return _Pixtral(image_processor, **_known_to(_Pixtral, settings))
        own = getattr(transformers, self.processor)
        kind = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
        return kind(**_known_to(own, settings) | {"image_processor": image_processor, "tokenizer": tokenizer})


class _Pixtral:
    """Stands in for `PixtralProcessor`, whose module imports torchvision."""

    def __init__(
        self,
        pixels: Any,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
    ) -> None:
        self._pixels, self._side = pixels, patch_size * spatial_merge_size
        self.image_token, self._break, self._end = image_token, image_break_token, image_end_token

    def image_processor(self, images: Any, **options: Any) -> Any:
        return self._pixels(images, patch_size=self._side, **options)

    def replace_image_token(self, inputs: Any, image_idx: int) -> str:
        rows, columns = (int(length) // self._side for length in inputs["image_sizes"][image_idx])
        return self._break.join([self.image_token * columns] * rows) + self._end


def _known_to(kind: Any, settings: Settings) -> dict[str, Any]:
    names = signature(kind.__init__).parameters.keys() - {"video_processor"}
    return {name: value for name, value in settings.items() if name in names}


# By the config's `model_type`.
FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), Family("Idefics3ImageProcessor", "Idefics3Processor", _in_tiles)),
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        Family("Qwen2VLImageProcessor", "Qwen3VLProcessor", _by_area),
    ),
    "gemma3": Family("Gemma3ImageProcessor", "Gemma3Processor", _fixed, is_bidirectional=True),
    "mistral3": Family("PixtralImageProcessor", "PixtralProcessor", _by_longest_side),
}
FAMILY_NAMES = "SmolVLM, Idefics 3, Qwen3-VL, Qwen3.5, Gemma 3 and Mistral 3"
