"""The base model that an exported adapter names. It must be the one that the adapter was trained on, and stay so."""

import json
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunefork._devices import Device, Precision
from tunefork._export.measuring import merged_as
from tunefork._export.merging import upcast_for
from tunefork._export.trained import Trained
from tunefork._models.location import BASE_FOLDER, MODEL_RECORD, QUANTISATION_FILE
from tunefork._models.repository import Repository
from tunefork._models.saving import save_model
from tunefork._models.source import CARRIED_FILES
from tunefork._runs.folder import run_of_model
from tunefork._runs.outputs import read_listing

# The files of an export, in any format, that a loader reads.
LOADED_FILE = re.compile(
    r"(base/)?("
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|model\.gguf|Modelfile|(base_quantization|tunefork)\.json"
    r"|(adapter_|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)?config\.json"
    r"|(additional_chat_templates/[^/]+|chat_template)\.jinja|tokenizer\.(json|model)|spiece\.model"
    r"|(special_tokens_map|added_tokens|vocab)\.json|(merges|vocab)\.txt)"
)


@dataclass(frozen=True)
class Base:
    # Where the base is until the export takes its place. None if the adapter's config already says so.
    for_loading: str | None
    notes: list[str]


def settle_base(trained: Trained, precision: Precision, folder: Path, out: Path, device: Device) -> Base:
    """Names the base in the adapter that `folder` holds. A base that a server could not get goes into the export."""
    source, copy = trained.source, folder / BASE_FOLDER
    path = None if source.base_files.commit else Path(source.base).resolve()
    if trained.is_quantised:
        upcast = upcast_for(trained)
        rounded = merged_as(precision.dtype, trained.model.unload(), upcast, device, trained.scratch)
        save_model(rounded, source, trained.prompt_format, copy)
        (folder / QUANTISATION_FILE).unlink()
        _update(folder / MODEL_RECORD, base_digest=replace(source, base_files=Repository(str(copy))).base_digest())
        reason = "the NF4-rounded weights that the adapter was trained on"
    elif path and (run_of_model(path) or read_listing(path.parent if path.name == BASE_FOLDER else path)):
        _copy_model(path, copy, source.trust_remote_code)
        reason = f"a copy of {path}, which changes if it is extended or overwritten"
    else:
        _update(folder / "adapter_config.json", base_model_name_or_path=str(path or source.base))
        return Base(None, [])
    _update(folder / "adapter_config.json", base_model_name_or_path=str(out / BASE_FOLDER), revision=None)
    return Base(str(copy), [f"Its base model is in {out / BASE_FOLDER}: {reason}."])


def _copy_model(folder: Path, copy: Path, with_code: bool) -> None:
    """The folder may also hold the user's own files, which must not reach an upload."""
    for path in (*folder.glob("*"), *folder.glob("additional_chat_templates/*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and (
            LOADED_FILE.fullmatch(name) or name in CARRIED_FILES or (with_code and path.suffix == ".py")
        ):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy / name)


def _update(path: Path, **values: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values, indent=2) + "\n")
