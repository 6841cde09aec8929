"""Reading all of a model but its weights: the config, the tokenizer and the image processor.

`preview` reads these without torch, when transformers offers its auto classes only in their own module.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from tunefork._config import ModelSettings
from tunefork._core.errors import RefusedError
from tunefork._core.heads import Head
from tunefork._data.images.families import FAMILIES, FAMILY_NAMES
from tunefork._data.images.processor import IMAGE_SETTINGS, SETTINGS, ImageProcessor
from tunefork._data.templates.defaults import without_defaults
from tunefork._models.context_length import apply_changes, extend_context
from tunefork._models.head_files import ENCODERS, is_encoder, module_files, saved_head
from tunefork._models.location import (
    MODEL_RECORD,
    QUANTISATION_FILE,
    ModelLocation,
    UnreadableModelError,
    locate_model,
    read_json,
    refusing_unreadable,
)
from tunefork._models.prequantized import unpacking_of
from tunefork._models.repository import Repository, open_repository
from tunefork._runs.migration import upgrade_quantisation

# What a multimodal checkpoint needs beside its tokenizer.
PROCESSOR_FILES = (SETTINGS, IMAGE_SETTINGS, "video_preprocessor_config.json")
_VOCABULARY_FILES = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt")
# transformers does not save these again. Converters and servers read the vocabulary files.
CARRIED_FILES = (*_VOCABULARY_FILES, "LICENSE", "LICENSE.txt", "NOTICE")
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)
# In an adapter's `MODEL_RECORD`: `ModelSource.config_changes`, for which peft has no place.
CONFIG_CHANGES = "base_config"
_GENERATION_FILE = "generation_config.json"
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class ModelSource(ModelLocation):
    config: Any
    generation_config: dict[str, Any]
    tokenizer: Any
    # The files that decide the tokens: those of the tokenizer, its template, the stop tokens and the image processor.
    tokenizer_files: list[Path]
    stop_ids: frozenset[int]
    # The rows of the embedding. It is more than the files hold where the model is to get rows for new tokens.
    vocabulary_size: int
    trust_remote_code: bool
    # How the base was held while the adapter trained: "none" or "nf4".
    quantize: str = "none"
    # With nf4, the modules that stayed in full precision, by a part of their names.
    unquantised: Sequence[str] = ()
    # None for a model whose images are not read.
    processor: ImageProcessor | None = None
    # How --context-length has made `config` differ from the base's file, as keywords for `from_pretrained`.
    config_changes: Mapping[str, Any] = field(default_factory=dict)
    # For a model that writes no text, but for a decoder's reward model: the head that the job wants, and the files'.
    head: Head | None = None
    saved_head: Head | None = None

    @property
    def needs_tower(self) -> bool:
        """Known once the data has been read."""
        return bool(self.processor and self.processor.is_in_use)

    @property
    def context_length(self) -> int | None:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return positions and positions - first_position(self.config)

    @property
    def is_reward_model(self) -> bool:
        if self.head:
            return self.head.kind == "reward"
        if self.adapter:
            return self.adapter_config.get("task_type") == "SEQ_CLS"
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or [])


def first_position(config: Any) -> int:
    """These families count positions from past their padding token's id."""
    return (
        config.pad_token_id + 1
        if config.model_type in ("roberta", "xlm-roberta", "mpnet") and is_encoder(config)
        else 0
    )


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def rows_in_adapter(source: ModelSource) -> set[int]:
    """The tokens whose rows the source's adapter holds."""
    indices = source.adapter_config.get("trainable_token_indices") or []
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices)


def notes_on_context(source: ModelSource) -> list[str]:
    """For whoever loads an adapter on this source without tunefork."""
    note = (
        "The context was extended, and peft loads the base model's own config. "
        f"Give from_pretrained() the keywords under {CONFIG_CHANGES} in the adapter's {MODEL_RECORD}."
    )
    return [note] if source.config_changes else []


def vllm_context_options(source: ModelSource) -> list[str]:
    """For a server that loads the base's own files."""
    changes = source.config_changes
    return ["--hf-overrides", json.dumps(changes), "--max-model-len", str(source.context_length)] if changes else []


def token_names(source: ModelSource, ids: list[int]) -> str:
    names = ", ".join(source.tokenizer.convert_ids_to_tokens(ids[:_NAMES_SHOWN]))
    return names + (f" and {len(ids) - _NAMES_SHOWN:,} more" if len(ids) > _NAMES_SHOWN else "")


def open_model_source(settings: ModelSettings, location: ModelLocation | None = None) -> ModelSource:
    location = location or locate_model(settings)
    files, base_files, name = location.files, location.base_files, location.files.name
    # An explicit False keeps transformers from asking at the terminal.
    trust = {"trust_remote_code": settings.trust_remote_code}
    with refusing_unreadable(name):
        config = AutoConfig.from_pretrained(location.base, **base_files.options, **trust)
        own = files if read_json(files, "tokenizer_config.json") else base_files
        if settings.tokenizer:
            own = open_repository(settings.tokenizer)
        # Fetch these now: transformers takes a failed download for an absent file, and a failure while saving would
        # cost the run its model.
        base_files.files([*CARRIED_FILES, *PROCESSOR_FILES])
        fetched = [*own.files(_TOKENIZER_FILES), *map(base_files.file, (*_VOCABULARY_FILES, *PROCESSOR_FILES))]
        # With mistral-common installed, transformers would pick a tokenizer that has no chat template or offsets.
        tokenizer = AutoTokenizer.from_pretrained(own.name, mistral_format=False, **own.options, **trust)
        processor = _open_processor(config, (files, base_files), own, tokenizer, settings)
        generation = read_json(files, _GENERATION_FILE) or read_json(base_files, _GENERATION_FILE)
        fetched.append(files.file(_GENERATION_FILE) or base_files.file(_GENERATION_FILE))
        quantisation = upgrade_quantisation(read_json(files, QUANTISATION_FILE) if location.adapter else {})
    quantize = quantisation.get("quantize", "none")
    if quantize not in ("none", "nf4"):
        raise RefusedError(f"{QUANTISATION_FILE} in {name} names {quantize!r}, and this tunefork knows only nf4.")
    if published_auto_class(config) is None and not is_encoder(config):
        raise RefusedError(
            f"{name} is a {config.model_type} model, which transformers cannot load as a decoder alone. "
            f"Use a causal language model, or for classify, embed and rerank one of {', '.join(ENCODERS)}."
        )
    unpacking_of(config, location.base)  # Refuses a scheme that cannot be unpacked, before the data is read.
    changes = location.record.get(CONFIG_CHANGES, {}) if location.adapter else {}
    apply_changes(config, changes)
    if settings.context_length:
        changes = extend_context(config, settings.context_length, name, changes)
        tokenizer.model_max_length = max(tokenizer.model_max_length, settings.context_length)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise RefusedError(f"{name} has no tokenizer files. Save the model's tokenizer into the same folder.")
    # tunefork applies a saved model's defaults itself, from its prompt format, so that an option can replace them.
    # A template that has been copied away from its prompt format keeps them.
    if location.record and not settings.tokenizer:
        tokenizer.chat_template = without_defaults(tokenizer.chat_template)
    if settings.chat_template:
        tokenizer.chat_template = _read_template(settings.chat_template)
    stop, head = generation.get("eos_token_id"), saved_head(location)
    if head and head.kind == "vector" and not location.record:
        fetched += module_files(base_files)
    if stop is None:
        stop = getattr(config.get_text_config(), "eos_token_id", None)
    return ModelSource(
        **vars(location),
        config=config,
        generation_config=generation,
        tokenizer=tokenizer,
        tokenizer_files=[path for path in fetched if path],
        stop_ids=frozenset([stop] if isinstance(stop, int) else stop or []),
        vocabulary_size=config.get_text_config().vocab_size,
        trust_remote_code=settings.trust_remote_code,
        quantize=quantize,
        unquantised=quantisation.get("unquantised", []),
        processor=processor,
        config_changes=changes,
        head=head,
        saved_head=head,
    )


def open_other_model(option: str, settings: ModelSettings) -> ModelSource:
    """A teacher or a reward model. Refusals name the `option` that gave it."""
    try:
        return open_model_source(settings)
    except UnreadableModelError as error:
        raise UnreadableModelError(f"{option} {settings.model}: {error.problem}", option) from None
    except RefusedError as error:
        raise RefusedError(f"{option} {settings.model}: {error}") from None


def _open_processor(
    config: Any, places: Sequence[Repository], tokenizer_files: Repository, tokenizer: Any, settings: ModelSettings
) -> ImageProcessor | None:
    """From the first of the `places` that has one: an adapter's own holds the --image-size that it was trained with."""
    if config.model_type not in FAMILIES or published_auto_class(config) is not AutoModelForImageTextToText:
        if settings.image_size:
            raise RefusedError(f"--image-size needs a model whose images are read: {FAMILY_NAMES}.")
        return None
    # The processor's template, where it has one of its own, is the one that knows of images.
    if not tokenizer_files.file("chat_template.jinja"):
        own_template = read_json(tokenizer_files, "chat_template.json").get("chat_template")
        tokenizer.chat_template = own_template or tokenizer.chat_template
    found = [{name: read_json(place, name) for name in (IMAGE_SETTINGS, SETTINGS)} for place in places]
    files = found[0] if any(found[0].values()) else found[-1]
    return ImageProcessor(config, files, tokenizer, settings.image_size, settings.fetch_images)


def published_auto_class(config: Any) -> Any:
    """The one that gives the class which the model's maker published. None where that is no decoder."""
    if config.is_encoder_decoder:
        return None
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if is_multimodal(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        is_text_only = any(name.endswith("ForCausalLM") for name in config.architectures or [])
        if not (is_causal and is_text_only):
            return AutoModelForImageTextToText
    return AutoModelForCausalLM if is_causal else None


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise RefusedError(f"Cannot read the chat template {path}: {error}") from None
