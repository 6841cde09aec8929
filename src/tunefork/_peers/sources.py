"""The peers' data sets as `data`, `eval_data` and `columns`."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefork._core.errors import RefusedError
from tunefork._peers.ledger import Ledger, words

_AS_FOUND = "tunefork finds this in the records"
# The keys and the speakers of a message that the readers know.
_MESSAGE_WORDS = {
    "role": ("role", "from"),
    "content": ("content", "value"),
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model"),
    "tool": ("tool", "observation", "function"),
    "observation": ("tool", "observation", "function"),
    "function": ("function_call",),
}
_SAME_ROLES = {role: role for role in ("prompt", "messages", "system", "tools", "history", "chosen", "rejected")}
_AXOLOTL_ROLES = _SAME_ROLES | {"instruction": "prompt", "input": "input", "output": "completion"}
_AXOLOTL_ROLES |= {"completion": "completion", "label": "label"}
_AXOLOTL_TYPES = ("sharegpt", "completion", "chat_template", "chat_template.default")
_FACTORY_ROLES = _SAME_ROLES | {"query": "input", "response": "completion", "kto_tag": "label", "images": "images"}


@dataclass
class Source:
    name: str
    columns: dict[str, str] = field(default_factory=dict)


def migrate_sources(ledger: Ledger, file: Path) -> None:
    if ledger.peer == "llama-factory":
        data, held_out = _factory_sources(ledger, file)
    elif ledger.peer == "axolotl":
        data, held_out = _listed(ledger, "datasets", "data"), _listed(ledger, "test_datasets", "eval_data")
    else:
        data, held_out = _trl_sources(ledger)
    for setting, sources in (("data", data), ("eval_data", held_out)):
        if sources:
            ledger.settings[setting] = [source.name for source in sources] if sources[1:] else sources[0].name
    columns = [source.columns or None for source in data + held_out]
    if any(columns):
        ledger.settings["columns"] = columns[0] if all(each == columns[0] for each in columns) else columns


def _trl_sources(ledger: Ledger) -> tuple[list[Source], list[Source]]:
    data, held_out = _listed(ledger, "datasets", "data"), []
    naming = ("dataset_name", "dataset_config")
    if data:
        ledger.waive("`datasets` takes its place", *naming, "dataset_train_split", "dataset_test_split")
    elif ledger.get("dataset_name"):
        data = [Source(_locate(ledger, "data", *naming, "dataset_train_split"))]
        if ledger.get("eval_strategy", "evaluation_strategy", default="no") in ("no", False):
            ledger.waive("the config evaluates nothing", "dataset_test_split")
        elif Path(data[0].name).exists():
            ledger.notes.append("The local data has no test split: give the held-out records as eval_data.")
        else:
            held_out = [Source(_locate(ledger, "eval_data", *naming, "dataset_test_split", "test"))]
    # TRL reads this column only where the records are plain text, so its default must not be forced.
    if (text := ledger.get("dataset_text_field", default="text")) == "text":
        ledger.waive(_AS_FOUND, "dataset_text_field")
    elif data:
        ledger.credit("columns", "dataset_text_field")
        for source in data + held_out:
            source.columns["text"] = str(text)
    return data, held_out


def _locate(
    ledger: Ledger, setting: str, path_key: str, subset_key: str, split_key: str, usual_split: str = "train"
) -> str:
    """A source's name from the keys that `datasets.load_dataset` would be given."""
    path, subset = str(ledger.get(path_key)), ledger.get(subset_key)
    split = str(ledger.get(split_key, default=usual_split))
    ledger.credit(setting, path_key, subset_key, split_key)
    if not (Path(path).exists() or Path(path).suffix in (".json", ".jsonl", ".csv", ".parquet", ".arrow", ".txt")):
        return f"{path}:{subset}:{split}" if subset else f"{path}:{split}"
    if subset:
        ledger.reject("local data has no subsets", subset_key)
    split = _whole_split(ledger, split_key, usual_split)
    patterns = (f"**/{split}*.*", f"**/{split}/*") if Path(path).is_dir() and split.isidentifier() else ()
    if pattern := next((each for each in patterns if any(Path(path).glob(each))), None):
        return f"{path}/{pattern}"
    if Path(path).is_dir() and split != "train":
        ledger.reject(f"{path} has no file or folder that is named for this split", split_key)
    return path


def _whole_split(ledger: Ledger, key: str, usual: str = "train") -> str:
    split, *rest = re.split(r"[\[+]", str(ledger.get(key, default=usual)))
    if rest:
        ledger.reject("local data is read whole; `weights` takes a share of it", key)
    return split


def _listed(ledger: Ledger, key: str, setting: str) -> list[Source]:
    """The entries of TRL's or axolotl's list of data sets."""
    sources = []
    for at in dict.fromkeys(".".join(each.split(".")[:2]) + "." for each in ledger.open_keys(f"{key}.")):
        if not (path := ledger.get(f"{at}path")):
            continue
        files = words(ledger.get(f"{at}data_files"))
        is_format = path in ("json", "csv", "parquet", "arrow", "text")
        if files and (is_format or Path(str(path)).is_dir() or all(Path(each).exists() for each in files)):
            names = [each if is_format or Path(each).exists() else str(Path(str(path), each)) for each in files]
            ledger.credit(setting, f"{at}path", f"{at}data_files", f"{at}split")
            _whole_split(ledger, f"{at}split")
        else:
            names = [_locate(ledger, setting, f"{at}path", f"{at}name", f"{at}split")]
            ledger.reject("a data set on the hub is read by subset and split", f"{at}data_files")
        ledger.waive(_AS_FOUND, f"{at}ds_type")
        ledger.reject("every column is read; list the others in columns, as unused: a+b", f"{at}columns")
        columns = _axolotl_columns(ledger, at) if ledger.peer == "axolotl" else {}
        sources += [Source(name, dict(columns)) for name in names]
    return sources


def _axolotl_columns(ledger: Ledger, at: str) -> dict[str, str]:
    kind = ledger.get(f"{at}type")
    if kind in _AXOLOTL_TYPES:
        ledger.waive(_AS_FOUND, f"{at}type")
    else:
        ledger.reject("records are read by their columns' names, and the model's template renders them", f"{at}type")
    roles = {f"{at}{under}field_{name}": role for name, role in _AXOLOTL_ROLES.items() for under in ("", "type.")}
    for name in _MESSAGE_WORDS:
        keys = (f"message_property_mappings.{name}", f"message_field_{name}", f"roles.{name}")
        _check_message_words(ledger, name, *(at + key for key in keys))
    for key, usual in ((f"{at}roles_to_train", ["assistant"]), (f"{at}train_on_eos", ["turn"])):
        if words(ledger.get(key)) == usual:
            ledger.waive("each reply is trained, with the token that ends it", key)
    return _columns(ledger, roles | {f"{at}field": "text"})


def _columns(ledger: Ledger, roles: dict[str, str]) -> dict[str, str]:
    ledger.credit("columns", *roles)
    return {role: str(ledger.get(key)) for key, role in roles.items() if ledger.get(key)}


def _check_message_words(ledger: Ledger, name: str, *keys: str) -> None:
    for key in keys:
        if set(words(ledger.get(key))) <= set(_MESSAGE_WORDS[name]):
            ledger.waive(_AS_FOUND, key)
        else:
            ledger.reject(f"in a message, this must be {' or '.join(_MESSAGE_WORDS[name])}", key)


def _factory_sources(ledger: Ledger, file: Path) -> tuple[list[Source], list[Source]]:
    folder = Path(str(ledger.get("dataset_dir", default="data")))
    if not folder.exists() and (file.parent / folder).exists():
        folder = file.parent / folder
    ledger.credit("data", "dataset_dir")
    found: dict[str, list[Source]] = {}
    for key, setting in (("dataset", "data"), ("eval_dataset", "eval_data")):
        ledger.credit(setting, key)
        sources = (_factory_source(ledger, folder, name, setting) for name in words(ledger.get(key)))
        found[setting] = [source for source in sources if source]
    return found["data"], found["eval_data"]


def _factory_source(ledger: Ledger, folder: Path, name: str, setting: str) -> Source | None:
    if str(folder) == "ONLINE":
        return Source(f"{name}:train")
    at = f"dataset_info.{name}."
    ledger.read(_factory_entry(folder / "dataset_info.json", name), at)
    if ledger.get(f"{at}hf_hub_url"):
        source = _locate(ledger, setting, f"{at}hf_hub_url", f"{at}subset", f"{at}split")
        ledger.waive("hf_hub_url takes its place", f"{at}ms_hub_url", f"{at}om_hub_url", f"{at}file_name")
    elif file_name := ledger.get(f"{at}file_name"):
        source = str(folder / str(file_name))
        ledger.credit(setting, f"{at}file_name")
    else:
        ledger.reject("data comes from files or from the Hugging Face hub", *ledger.open_keys(at))
        return None
    ledger.waive(_AS_FOUND, f"{at}formatting", f"{at}ranking", f"{at}file_sha1")
    for word in _MESSAGE_WORDS:
        _check_message_words(ledger, word, f"{at}tags.{word}_tag")
    is_text = ledger.get("stage") == "pt"
    roles = {"prompt": "text"} if is_text else _FACTORY_ROLES
    columns = _columns(ledger, {f"{at}columns.{column}": role for column, role in roles.items()})
    return Source(source, {"text": "instruction"} | columns if is_text else columns)


def _factory_entry(path: Path, name: str) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RefusedError(f"Cannot read {path}, which describes the data: {error}. Set dataset_dir.") from None
    if not isinstance(entries, dict) or not isinstance(entries.get(name), dict):
        raise RefusedError(f"{path} does not describe the data set {name!r}.")
    return entries[name]
