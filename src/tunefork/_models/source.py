"""Finding a model, and reading all of it but the weights."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from tunefork._config import ModelSettings
from tunefork._core.errors import RefusedError, first_line
from tunefork._data.images.families import FAMILIES, FAMILY_NAMES
from tunefork._data.images.processor import IMAGE_SETTINGS, SETTINGS, ImageProcessor
from tunefork._models.quantization.modules import nf4_weights
from tunefork._models.quantization.prequantized import unpacking_of
from tunefork._models.quantization.quantize import quantised_layers
from tunefork._models.repository import Repository, open_repository
from tunefork._models.structure import expert_stacks, is_multimodal
from tunefork._runs.folder import MODEL_FOLDER, holds_run, relocated, run_and_step, run_of_model

# Beside an adapter that was trained on a quantised base. peft would warn of such a key in its own config.
_QUANTISATION_FILE = "base_quantization.json"
# What a multimodal checkpoint needs beside its tokenizer.
PROCESSOR_FILES = (SETTINGS, IMAGE_SETTINGS, "video_preprocessor_config.json")
# transformers does not save these again. Converters and servers read the first four.
CARRIED_FILES = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "LICENSE", "LICENSE.txt", "NOTICE")
_TOKENIZER_FILES = ("tokenizer.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")


class UnreadableModelError(RefusedError):
    def __init__(self, problem: str, option: str = "--model") -> None:
        super().__init__(f"{problem} {option} takes a hub name, a model folder or a run's folder.")
        self.problem = problem


@dataclass(frozen=True)
class ModelSource:
    # What holds the whole weights.
    base_files: Repository
    # An adapter on top of them, with its settings.
    adapter_files: Repository | None
    adapter_config: dict[str, Any]
    config: Any
    generation_config: dict[str, Any]
    tokenizer: Any
    stop_ids: frozenset[int]
    trust_remote_code: bool
    # How the base was held while the adapter trained: "none" or "nf4".
    quantize: str = "none"
    # The adapter was trained on NF4 by the first release, which neither quantised nor adapted experts and the output
    # layers of linear attention. What that release began goes on with its choice of layers.
    is_legacy: bool = False
    # None for a model whose images are not read.
    processor: ImageProcessor | None = None

    @property
    def needs_tower(self) -> bool:
        """Known once the data has been read."""
        return bool(self.processor and self.processor.is_in_use)

    @property
    def base(self) -> str:
        return self.base_files.name

    @property
    def adapter(self) -> str | None:
        return self.adapter_files.name if self.adapter_files else None

    @property
    def adapter_folder(self) -> str:
        """On this host, with the weights in it."""
        assert self.adapter_files
        with refusing_unreadable(self.adapter_files.name):
            found = map(self.adapter_files.file, ("adapter_model.safetensors", "adapter_model.bin"))
            if not (weights := next(filter(None, found), None)):
                raise OSError("it has no adapter_model.safetensors")
        return str(weights.parent)

    @property
    def commit(self) -> str | None:
        """Of the model that was named, if that is on the hub."""
        return (self.adapter_files or self.base_files).commit

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def is_reward_model(self) -> bool:
        if self.adapter:
            return self.adapter_config.get("task_type") == "SEQ_CLS"
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or [])

    @property
    def vocabulary_size(self) -> int:
        return self.config.get_text_config().vocab_size


def open_model_source(settings: ModelSettings) -> ModelSource:
    name = _model_folder_of_run(settings.model)
    # An explicit False keeps transformers from asking at the terminal.
    trust = {"trust_remote_code": settings.trust_remote_code}
    with refusing_unreadable(name):
        files = open_repository(name, settings.revision)
        if settings.revision and not files.commit:
            raise RefusedError(f"--revision is for a model on the hub, and {settings.model} is a folder.")
        adapter_config = _read_json(files, "adapter_config.json")
        quantisation = _read_json(files, _QUANTISATION_FILE) if adapter_config else {}
    if settings.base and not adapter_config and not run_of_model(Path(name)):
        raise RefusedError(f"--base is for a run or an adapter, and {name} holds all its weights.")
    base_files = open_base_of(name, adapter_config, settings.base) if adapter_config else files
    base = base_files.name
    with refusing_unreadable(name):
        config = AutoConfig.from_pretrained(base, **base_files.options, **trust)
        own = files if _read_json(files, "tokenizer_config.json") else base_files
        if settings.tokenizer:
            own = open_repository(settings.tokenizer)
        # Now, since transformers would pass over a failure, and one at the end of a run would cost its model.
        for filename in ("tokenizer_config.json", *_TOKENIZER_FILES):
            own.file(filename)
        for filename in (*CARRIED_FILES, *PROCESSOR_FILES):
            base_files.file(filename)
        tokenizer = AutoTokenizer.from_pretrained(own.name, **own.options, **trust)
        processor = _open_processor(config, (files, base_files), own, tokenizer, settings)
        generation = _read_json(files, "generation_config.json")
        generation = generation or (_read_json(base_files, "generation_config.json") if adapter_config else {})
    quantize = quantisation.get("quantize", "none")
    if quantize not in ("none", "nf4"):
        raise RefusedError(f"{_QUANTISATION_FILE} in {name} names {quantize!r}, and this tunefork knows only nf4.")
    if published_auto_class(config) is None:
        raise RefusedError(
            f"{name} is a {config.model_type} model, which transformers cannot load as a decoder alone. "
            "Use a causal language model."
        )
    unpacking_of(config, base)  # Refuses a scheme that cannot be unpacked, before the data is read.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise RefusedError(f"{name} has no tokenizer files. Save the model's tokenizer into the same folder.")
    if settings.chat_template:
        tokenizer.chat_template = _read_template(settings.chat_template)
    stop = generation.get("eos_token_id")
    if stop is None:
        stop = getattr(config.get_text_config(), "eos_token_id", None)
    return ModelSource(
        base_files=base_files,
        adapter_files=files if adapter_config else None,
        adapter_config=adapter_config,
        config=config,
        generation_config=generation,
        tokenizer=tokenizer,
        stop_ids=frozenset([stop] if isinstance(stop, int) else stop or []),
        trust_remote_code=settings.trust_remote_code,
        quantize=quantize,
        is_legacy=bool(quantisation) and "version" not in quantisation,
        processor=processor,
    )


def _open_processor(
    config: Any, places: Sequence[Repository], tokenizer_files: Repository, tokenizer: Any, settings: ModelSettings
) -> ImageProcessor | None:
    """From the first of the `places` that has one: an adapter's own holds the --image-size that it was trained with."""
    if config.model_type not in FAMILIES or published_auto_class(config) is not AutoModelForImageTextToText:
        if settings.image_size:
            raise RefusedError(f"--image-size needs a model whose images are read: {FAMILY_NAMES}.")
        return None
    # The processor's template, where it has one of its own, is the one that knows of images.
    if getattr(settings, "data_rules", 2) > 1 and not tokenizer_files.file("chat_template.jinja"):
        own_template = _read_json(tokenizer_files, "chat_template.json").get("chat_template")
        tokenizer.chat_template = own_template or tokenizer.chat_template
    found = [{name: _read_json(place, name) for name in (IMAGE_SETTINGS, SETTINGS)} for place in places]
    files = found[0] if any(found[0].values()) else found[-1]
    return ImageProcessor(config, files, tokenizer, settings.image_size, settings.fetch_images)


def open_base_of(adapter: str, adapter_config: dict[str, Any], given: str | None = None) -> Repository:
    """The `given` one, or the one that the adapter names, which may have moved along with the adapter's run."""
    name, revision = adapter_config.get("base_model_name_or_path") or "", adapter_config.get("revision")
    if given and given != name:
        name, revision = _model_folder_of_run(given), None
    elif run := run_of_model(Path(adapter)):
        name = relocated(name, run)
    if not given and (not name or (Path(name).is_absolute() and not Path(name).exists())):
        raise RefusedError(f"The base model of {adapter} is not at {name!r}. Say where it is with --base.")
    with refusing_unreadable(name):
        return open_repository(name, revision)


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


def mark_if_quantised(model: Any, folder: Path) -> None:
    if nf4_weights(model):
        mark_as_quantised(folder, is_legacy=bool(expert_stacks(model) or quantised_layers(model)))


def mark_as_quantised(folder: Path, is_legacy: bool) -> None:
    """Leave beside a saved adapter what `open_model_source` reads as `quantize` and `is_legacy`."""
    version = {} if is_legacy else {"version": 2}
    (folder / _QUANTISATION_FILE).write_text(json.dumps({"quantize": "nf4", **version}) + "\n")


@contextmanager
def refusing_unreadable(name: str) -> Iterator[None]:
    """Turn the ways in which transformers reports a missing or broken model into a refusal."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise RefusedError(f"{name} runs its own Python code. If you trust it, pass --trust-remote-code.") from None
        raise UnreadableModelError(f"Cannot load the model {name}: {first_line(error).rstrip('.')}.") from None


def _model_folder_of_run(name: str) -> str:
    run, step = run_and_step(Path(name))
    if step is not None:
        raise RefusedError(f"{name} is a checkpoint. Resume its run, or train on from its `tunefork export`.")
    if run != Path(name):
        raise RefusedError(f"{name} is a sweep. Name one of its runs, such as the best: {run}")
    if not holds_run(run):
        return name
    folder = Path(name, MODEL_FOLDER)
    if not folder.is_dir():
        raise RefusedError(
            f"The run in {name} did not finish, so it has no model. Resume it, or use its --checkpoint last."
        )
    return str(folder)


def _read_json(files: Repository, filename: str) -> dict[str, Any]:
    path = files.file(filename)
    return json.loads(path.read_bytes()) if path else {}


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise RefusedError(f"Cannot read the chat template {path}: {error}") from None


def defining_files(source: ModelSource) -> list[Path]:
    """The files that hold the weights and describe them."""
    with refusing_unreadable(source.base):
        names = ["config.json"]
        for whole in ("model.safetensors", "pytorch_model.bin"):
            shards = sorted(set(_read_json(source.base_files, f"{whole}.index.json").get("weight_map", {}).values()))
            if shards or source.base_files.file(whole):
                names += shards or [whole]
                break
        found = [source.base_files.file(name) for name in names]
        if source.adapter_files:
            found += [source.adapter_files.file(f"adapter_{name}") for name in ("config.json", "model.safetensors")]
    return [path for path in found if path]
