"""Writing the trained model so that transformers and peft alone can load it."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tunefork._core.errors import RunFailedError
from tunefork._core.private_api import find_file
from tunefork._models.adapters.token_rows import rows_of
from tunefork._models.source import ModelSource, mark_if_quantised
from tunefork._models.structure import has_score_head

# What a multimodal checkpoint needs beside its tokenizer.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def save_model(model: Any, source: ModelSource, stop_ids: Collection[int], folder: Path) -> None:
    is_reward_model = has_score_head(model)
    if is_reward_model:
        _pad_apart_from(stop_ids={*source.stop_ids, *stop_ids}, tokenizer=source.tokenizer, config=model.config)
    else:
        _end_with_reply_token(source, stop_ids)
    # The adapter holds every added row, and peft would save the whole embedding and head as well.
    has_rows = rows_of(model.get_input_embeddings()) is not None
    try:
        model.save_pretrained(folder, **({"save_embedding_layers": False} if has_rows else {}))
        mark_if_quantised(model, folder)
        source.tokenizer.save_pretrained(folder)
        for name in _PROCESSOR_FILES:
            if path := find_file(source.base, name):
                shutil.copyfile(path, folder / name)
        # Written as plain JSON: transformers refuses to save many a published config once anything in it changes.
        generation = {**source.generation_config, "eos_token_id": sorted({*source.stop_ids, *stop_ids})}
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    except (OSError, SafetensorError) as error:
        raise RunFailedError(f"Cannot save the model in {folder.parent}: {error}") from None


def _end_with_reply_token(source: ModelSource, stop_ids: Collection[int]) -> None:
    """For servers that stop at the tokenizer's EOS. A template that writes `eos_token` would change with it."""
    tokenizer, new = source.tokenizer, set(stop_ids) - source.stop_ids
    if len(new) == 1 and tokenizer.eos_token_id not in stop_ids and "eos_token" not in str(tokenizer.chat_template):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(new.pop())


def _pad_apart_from(stop_ids: Collection[int], tokenizer: Any, config: Any) -> None:
    """transformers reads a score at the last token that is not padding, so a text must not end with that token."""
    candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.added_tokens_decoder]
    taken = {*stop_ids, tokenizer.eos_token_id, None}
    pad = next(
        (token for token in candidates if token not in taken and token < config.get_text_config().vocab_size), None
    )
    tokenizer.pad_token = None if pad is None else tokenizer.convert_ids_to_tokens(pad)
    config.pad_token_id = config.get_text_config().pad_token_id = pad
