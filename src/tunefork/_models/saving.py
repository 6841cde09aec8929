"""Writing the trained model so that transformers and peft alone can load it, in the class that its maker published."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from huggingface_hub.errors import StrictDataclassError
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from tunefork._core.errors import RunFailedError
from tunefork._core.heads import Head
from tunefork._data.templates.defaults import ChatTemplates
from tunefork._devices import Cpu
from tunefork._models.adapters.whole_modules import add_to_saved_adapter
from tunefork._models.head_files import is_encoder, write_modules
from tunefork._models.loading import ModelFiles
from tunefork._models.location import MODEL_RECORD, QUANTISATION_FILE
from tunefork._models.prequantized import scheme_of
from tunefork._models.source import CARRIED_FILES, CONFIG_CHANGES, PROCESSOR_FILES, ModelSource
from tunefork._models.structure import decoder_layers, has_score_head, layer_configs
from tunefork._models.token_rows import rows_of
from tunefork._runs.migration import FORMAT

FILE_SIZE = 5 * 10**9


class SavedPrompt(Protocol):
    """What saving needs of `_job/prompt_format.py`."""

    @property
    def stop_ids(self) -> Collection[int]: ...

    def served_template(self, tokenizer: Any) -> ChatTemplates: ...

    def model_dump(self, *, mode: str) -> dict[str, Any]: ...


def save_model(
    model: Any,
    source: ModelSource,
    prompt_format: SavedPrompt,
    folder: Path,
    weights: Iterable[Mapping[str, Tensor]] = (),
    file_size: int = FILE_SIZE,
) -> None:
    """An adapter's weights are on the host. A whole model's are too, unless `weights` gives them part by part."""
    is_reward_model, stop_ids = has_score_head(model), prompt_format.stop_ids
    if head := source.head:
        _prepare_for_peers(head, source.tokenizer, model.config)
    elif is_reward_model:
        _pad_apart_from(stop_ids={*source.stop_ids, *stop_ids}, tokenizer=source.tokenizer, config=model.config)
    else:
        _end_with_reply_token(source, stop_ids)
    try:
        if is_adapter := isinstance(model, PeftModel):
            model.active_peft_config.revision = source.base_files.commit
            _sort_targets(model.active_peft_config)
            model.save_pretrained(folder, save_embedding_layers=_saves_embeddings(model, source))
            add_to_saved_adapter(model, folder)
        else:
            if not is_reward_model:
                _name_stop_tokens(model.config, source, stop_ids)
            model.save_pretrained(folder, state_dict={})  # The config, and any remote code.
            save_weights(model, source, weights or weights_by_layer(model), folder, file_size)
        # sentence-transformers would put every text into a chat template, if there were one.
        _save_tokenizer(source.tokenizer, None if head else prompt_format.served_template(source.tokenizer), folder)
        if head and head.kind == "vector":
            write_modules(head, model.config.get_text_config().hidden_size, folder)
        record = {"format": FORMAT, "prompt_format": prompt_format.model_dump(mode="json")}
        record |= {CONFIG_CHANGES: source.config_changes} if is_adapter and source.config_changes else {}
        _write_json(folder / MODEL_RECORD, record | ({"base_digest": source.base_digest()} if is_adapter else {}))
        if is_adapter and source.quantize != "none":
            rule = {"unquantised": source.unquantised} if source.unquantised else {"version": 2}
            _write_json(folder / QUANTISATION_FILE, {"quantize": source.quantize, **rule})
        if source.processor:
            source.processor.save(folder)
        for name in PROCESSOR_FILES + (() if is_adapter else CARRIED_FILES):
            if (path := source.base_files.file(name)) and not (folder / name).exists():
                shutil.copyfile(path, folder / name)
        # Written as plain JSON: transformers refuses to save many a published config once anything in it changes.
        generation = {**source.generation_config, "eos_token_id": sorted({*source.stop_ids, *stop_ids})}
        if not head:
            _write_json(folder / "generation_config.json", generation)
    except (OSError, SafetensorError) as error:
        raise RunFailedError(f"Cannot save the model in {folder.parent}: {error}") from None


def _saves_embeddings(model: Any, source: ModelSource) -> Any:
    """As peft's `save_embedding_layers`. Left to itself, peft asks the hub whether the vocabulary has grown."""
    embedding = model.get_input_embeddings()
    if rows_of(embedding) is not None:  # The adapter holds every added row.
        return False
    if any(isinstance(each, LoraLayer) for each in (embedding, model.get_output_embeddings())):
        return "auto"
    return getattr(model.config, "vocab_size", None) not in (None, source.config.get_text_config().vocab_size)


def _sort_targets(config: Any) -> None:
    """peft would write its set of targets in another order in each process, and so change the adapter's digest."""
    if isinstance(getattr(config, "target_modules", None), set):
        config.target_modules = sorted(config.target_modules)


def _save_tokenizer(tokenizer: Any, template: ChatTemplates, folder: Path) -> None:
    own, tokenizer.chat_template = tokenizer.chat_template, template
    try:
        tokenizer.save_pretrained(folder)
    finally:
        tokenizer.chat_template = own


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def weights_by_layer(model: Any) -> Iterator[dict[str, Tensor]]:
    """The state dict: first what is outside the decoder layers, then each layer. A tied weight is in it once."""
    layer_of = {tensor: layer for layer in decoder_layers(model) for tensor in (*layer.parameters(), *layer.buffers())}
    tied = {
        name
        for name, other in model.all_tied_weights_keys.items()
        if model.get_parameter_or_buffer(name) is model.get_parameter_or_buffer(other)
    }
    parts: defaultdict[nn.Module | None, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in tied:
            parts[layer_of.get(tensor)][name] = tensor
    yield from parts.values()


def save_weights(
    model: Any, source: ModelSource, weights: Iterable[Mapping[str, Tensor]], folder: Path, file_size: int
) -> None:
    """Only the weight files of a whole model. `model` may still have adapter layers, if `weights` are merged."""
    _write_weights(_as_published(model, source, weights), folder, file_size)


def _as_published(
    model: Any, source: ModelSource, weights: Iterable[Mapping[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Under the names and in the shapes of the base's files, with what those hold beside the trained model."""
    files = ModelFiles(source, model.dtype, Cpu(), has_score_head(model))
    # Inside an adapter's layers, the model has these under other names. A tied head is in no part.
    held = {f"{name}.weight" for name, module in model.named_modules() if module is model.get_output_embeddings()}
    for part in weights:
        held |= part.keys()
        yield from revert_weight_conversion(model, {name: each.detach() for name, each in part.items()}).items()
    yield from revert_weight_conversion(model, files.read_towers(model, held)).items()
    if not has_score_head(model) and not scheme_of(source.config):
        yield from _draft_layers(source)


def _draft_layers(source: ModelSource) -> Iterator[tuple[str, Tensor]]:
    """Multi-token prediction layers, which transformers does not load and inference servers use."""
    depth = len(layer_configs(source.config))
    has_next = getattr(source.config.get_text_config(), "num_nextn_predict_layers", 0)
    for path in source.weight_files():
        if path.suffix == ".safetensors" and not path.name.startswith("adapter_"):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
                    if re.search(r"(^|\.)mtp[._]", name) or (layer and has_next and int(layer[1]) >= depth):
                        yield name, file.get_tensor(name)


def _write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_size: int) -> None:
    """As `save_pretrained` lays them out, but with only one file's tensors in memory at a time."""
    written: list[tuple[Path, list[str]]] = []
    size = 0
    for part in in_files(tensors, file_size):
        written.append((folder / f"part-{len(written)}", list(part)))
        save_file(part, written[-1][0], {"format": "pt"})
        size += sum(tensor.nbytes for tensor in part.values())
    if len(written) == 1:
        written[0][0].replace(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, (path, names) in enumerate(written, 1):
        path = path.replace(folder / f"model-{number:05}-of-{len(written):05}.safetensors")
        places |= dict.fromkeys(names, path.name)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    _write_json(folder / "model.safetensors.index.json", index)


def in_files(tensors: Iterable[tuple[str, Tensor]], file_size: int) -> Iterator[dict[str, Tensor]]:
    """Each file's tensors. The caller is done with them once it asks for the next file's."""
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if part and size + tensor.nbytes > file_size:
            yield part
            part.clear()
            size = 0
        part[name] = tensor.contiguous()
        size += tensor.nbytes
    yield part


def _end_with_reply_token(source: ModelSource, stop_ids: Collection[int]) -> None:
    """For servers that stop at the tokenizer's EOS. A template that writes `eos_token` would change with it."""
    tokenizer, new = source.tokenizer, set(stop_ids) - source.stop_ids
    if len(new) == 1 and tokenizer.eos_token_id not in stop_ids and "eos_token" not in str(tokenizer.chat_template):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(new.pop())


def _name_stop_tokens(config: Any, source: ModelSource, stop_ids: Collection[int]) -> None:
    """Some engines read config.json, and others generation_config.json."""
    stops = sorted({*source.stop_ids, *stop_ids})
    for each in (config, config.get_text_config()) if stops else ():
        try:
            each.eos_token_id = stops if len(stops) > 1 else stops[0]
        except StrictDataclassError:  # This family has room for one.
            each.eos_token_id = min(stop_ids or stops)


def _prepare_for_peers(head: Head, tokenizer: Any, config: Any) -> None:
    """So that transformers and sentence-transformers cut and pad a text as `predict` does."""
    tokenizer.model_max_length, tokenizer.padding_side = head.max_length or tokenizer.model_max_length, "right"
    if not is_encoder(config):
        # A text is read at its last token that is not padding, so padding must be none that the tokenizer appends.
        ending = tokenizer.encode("a")[-1]
        candidates = tokenizer.pad_token_id, tokenizer.eos_token_id, *tokenizer.added_tokens_decoder
        pad = next((token for token in candidates if token not in (None, ending)), None)
        tokenizer.pad_token = None if pad is None else tokenizer.convert_ids_to_tokens(pad)
        config.pad_token_id = config.get_text_config().pad_token_id = pad


def _pad_apart_from(stop_ids: Collection[int], tokenizer: Any, config: Any) -> None:
    """transformers reads a score at the last token that is not padding, so a text must not end with that token."""
    candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.added_tokens_decoder]
    taken = {*stop_ids, tokenizer.eos_token_id, None}
    pad = next(
        (token for token in candidates if token not in taken and token < config.get_text_config().vocab_size), None
    )
    tokenizer.pad_token = None if pad is None else tokenizer.convert_ids_to_tokens(pad)
    config.pad_token_id = config.get_text_config().pad_token_id = pad
