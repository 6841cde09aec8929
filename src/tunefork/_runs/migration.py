"""Upgrading what earlier releases stored to the current format. No other module knows of an earlier format.

Each function takes a file's contents as they are stored, and returns them as the current format has them. Nothing is
written here, so read-only folders open too. A folder is stored in the current format once a command writes to it.

Format 1 was written by versions 0.1.0 and 0.2.0. The names of its files are spelled out here, since they must not
follow later changes.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from glob import escape, glob
from pathlib import Path
from typing import Any

import yaml

from tunefork._core.errors import RefusedError
from tunefork._core.files import cached_file_digest, file_digest, json_digest

FORMAT = 2

Json = dict[str, Any]

# Version 0.1.0 neither quantised nor adapted these modules.
_UNQUANTISED_IN_0_1 = ["experts", "linear_attn.out_proj"]
_LIKE_A_SPLIT = re.compile(r"test|val|dev|hold|held", re.IGNORECASE)
_LIKE_A_NUMBERED_IMAGE = re.compile(r"\s*(image|img|photo|picture)\D*\d", re.IGNORECASE)
_MODEL_FILES = (
    r"README\.md|(additional_chat_templates/[^/]+|chat_template)\.jinja|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(adapter_|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)?config\.json"
    r"|tokenizer\.(json|model)|(special_tokens_map|added_tokens|vocab)\.json|(merges|vocab)\.txt|spiece\.model"
    r"|LICENSE(\.txt)?|NOTICE|model\.gguf|Modelfile|adapter_model\.safetensors|base_quantization\.json"
)
_RUN_FILES = (
    r"run\.json|config\.yaml|(metrics|samples)\.jsonl|report\.html|trace\.json"
    r"|(checkpoints|final_checkpoint)/(damaged-)?step-\d+/(state\.json|tensors-\d+\.safetensors)"
    rf"|model/({_MODEL_FILES})"
)


def is_current(stored: Json, path: Path) -> bool:
    """False for an earlier format. A later one is refused, and a file without a format raises `ValueError`."""
    if not isinstance(stored, dict) or "format" not in stored:
        raise ValueError("it names no format")
    if stored["format"] not in range(1, FORMAT + 1):
        raise RefusedError(f"{path} has format {stored['format']!r}, from a later tunefork. Upgrade to read it.")
    return stored["format"] == FORMAT


def upgrade_settings(settings: Json) -> Json:
    """Settings that are only shown, or that begin a new run."""
    if not isinstance(settings, dict):
        return settings
    return {name: value for name, value in settings.items() if name != "data_rules"}


def upgrade_run_config(config: Json, folder: Path) -> Json:
    """config.yaml, to run it again. What earlier versions did in another way is spelled out in the settings."""
    if not isinstance(config, dict):
        return config
    info = _read_json(folder / "run.json")
    if config.get("data_rules") == 1 or info.get("versions", {}).get("tunefork") == "0.1.0":
        sources = [*_as_list(config.get("data")), *_as_list(config.get("eval_data"))]
        is_text = [name.lower().removesuffix(".gz").endswith(".txt") for name in sources]
        if isinstance(columns := config.get("columns"), dict) and columns:
            config = config | {"columns": {"images": "none"} | columns}
        elif not columns and any(is_text):
            config = config | {"columns": [{"text": "text"} if each else None for each in is_text]}
    if info.get("format") == 1:
        config = _as_format_1_ran(config, folder, info.get("unused_columns", []))
    return upgrade_settings(config)


def _as_format_1_ran(config: Json, folder: Path, unused_columns: list[str]) -> Json:
    return {"router_loss": 0} | _with_nothing_in_doubt(_with_whole_folders(config, folder), unused_columns)


def _with_whole_folders(config: Json, folder: Path) -> Json:
    """Format 1 read all of a folder, whatever its files were named. So does a glob."""

    def whole(name: str) -> str:
        moved = folder / os.path.relpath(name, config.get("out") or folder)
        path = Path(name) if os.path.exists(name) else moved  # noqa: PTH110 (it takes any text)
        if not os.path.isdir(path):  # noqa: PTH112
            return name
        inside = (each for _, folders, files in os.walk(path, followlinks=True) for each in (*folders, *files))
        return f"{escape(name)}/*" if any(map(_LIKE_A_SPLIT.search, inside)) else name

    given = {setting: config[setting] for setting in ("data", "eval_data") if config.get(setting)}
    return config | {
        setting: list(map(whole, names)) if isinstance(names, list) else whole(names)
        for setting, names in given.items()
    }


def _with_nothing_in_doubt(config: Json, unused_columns: list[str]) -> Json:
    """Format 1 left out the columns, keys and sheets that it did not know, and took each value as it was stored."""
    numbered_images = [name for name in unused_columns if _LIKE_A_NUMBERED_IMAGE.match(name)]
    facts = {"unused": "+".join(["*", *numbered_images]), "verbatim": "*"}
    if isinstance(columns := config.get("columns"), list):
        return config | {"columns": [(each or {}) | facts for each in columns]}
    return config | {"columns": (columns or {}) | facts}


def _without_facts(columns: Any) -> Any:
    """Undoes `_with_nothing_in_doubt`, for columns that a later command has inherited."""
    if isinstance(columns, list):
        return own if any(own := list(map(_without_facts, columns))) else None
    return {role: name for role, name in (columns or {}).items() if role not in ("unused", "verbatim")} or None


def upgrade_run_info(info: Json, folder: Path) -> Json:
    """run.json."""
    if is_current(info, folder):
        return info
    config: Json = {}
    with suppress(OSError, yaml.YAMLError):  # Whoever needs the settings reads that file too, and reports the damage.
        config = upgrade_run_config(dict(yaml.safe_load((folder / "config.yaml").read_bytes())), folder)
    upgraded = {name: value for name, value in info.items() if name != "extended_from"} | {
        "format": FORMAT,
        "inputs": list(_run_inputs(info, config, folder)),
        "prompt_format": _prompt_format(info, config, folder),
        "adapter": _adapter_facts(info.get("adapter", {}), folder),
        "split": _held_out_ranks(info.get("data") or {}, config.get("seed", 0)),
    }
    if last_step := info.get("extended_from"):
        upgraded["extension"] = {"after_step": last_step, "model_score": None}
    return upgraded


def _run_inputs(info: Json, config: Json, folder: Path) -> Iterator[Json]:
    """Format 1 has digests of weights only. For other files, their times tell whether they predate the run."""

    def undigested(setting: str, kind: str, location: str) -> Json:
        path = Path(location)
        if location.endswith("/*"):  # A whole folder, as `upgrade_run_config` spells it.
            path = Path(next(iter(glob(location[:-2])), location))  # noqa: PTH207
        files = [each for each in (*path.glob("*"), *path.glob("model/*"), path) if each.is_file()]
        began = (folder / "config.yaml").stat().st_mtime_ns
        is_pinned = kind == "tokenizer" and not files and bool(config.get("revision"))
        is_older = bool(files) and all(each.stat().st_mtime_ns < began for each in files)
        found = {"setting": setting, "kind": kind, "location": location, "is_untouched": is_pinned or is_older}
        return found | {"files": [str(each) for each in files] or glob(location, recursive=True)}  # noqa: PTH207

    models: list[tuple[str, str, str]] = [
        (name, config[name], info[name]["fingerprint"])
        for name in ("model", "teacher")
        if config.get(name) and name in info
    ]
    for name, digest in info.get("reward", {}).get("fingerprints", {}).items():
        models += [
            (setting, name, digest) for setting in ("reward", "eval_metric") if name in _as_list(config.get(setting))
        ]
    for setting, location, digest in models:
        yield {"setting": setting, "kind": "weights", "location": location, "digest": digest}
    if config.get("model") and "model" in info:
        location = config.get("base") or config["model"]
        yield {"setting": "model", "kind": "base", "location": location, "digest": info["model"]["base_fingerprint"]}
        yield undigested("model", "tokenizer", config.get("tokenizer") or config["model"])
    for setting, kind in (("data", "records"), ("eval_data", "records"), ("chat_template", "template")):
        yield from (undigested(setting, kind, location) for location in _as_list(config.get(setting)))
    if tools := info.get("tools"):
        location = ", ".join(_as_list(config.get("tools")))
        yield {"setting": "tools", "kind": "schemas", "location": location, "digest": json_digest(tools)}


def _prompt_format(info: Json, config: Json, folder: Path) -> Json:
    count = len(_as_list(config.get("data")))
    columns, templates = (
        given[:count] if isinstance(given := config.get(name), list) else [given] * count
        for name in ("columns", "prompt_template")
    )
    first_prompt = ""
    with suppress(OSError, ValueError, AttributeError), (folder / "samples.jsonl").open("rb") as file:
        first_prompt = str(json.loads(file.readline()).get("prompt"))
    samples = "max_new_tokens" in config and config.get("on_policy", True)
    return {
        "longest_reply": config["max_new_tokens"] if samples else 0,
        "system": config.get("system") or None,
        "template_args": config.get("template_args"),
        "tools": info.get("tools"),
        "layouts": [{"columns": own, "prompt_template": each} for own, each in zip(columns, templates, strict=False)],
        "plain_ending": "\n" if first_prompt.endswith("\n") else "",
    }


def _held_out_ranks(data: Json, seed: int) -> list[list[int]]:
    """Format 1 drew held-out records one by one, and trained those that --eval-data repeated."""
    from numpy.random import RandomState

    def drawn(counts: Json) -> list[int]:
        usable = sum(counts.get(name, 0) for name in ("kept", "held_out", "left_out"))
        held = counts.get("held_out", 0)
        return sorted(RandomState([seed, 0, 1]).permutation(usable)[:held].tolist()) if held else []

    return list(map(drawn, data.get("sources", [data])))


def _adapter_facts(notes: Json, folder: Path) -> Json:
    """Version 0.1.0 adapted other layers than later ones. Its checkpoints tell which."""
    facts = {name: value for name, value in notes.items() if name != "legacy_layers"}
    states = [_read_json(path) for path in folder.glob("*checkpoint*/step-*/state.json")]
    if not notes.get("legacy_layers", bool(states)):
        return facts
    names = (name for state in states for name in state.get("tensors", ()))
    matches = (re.fullmatch(r"weight\.base_model\.model\.(.+)\.lora_A\..+", name) for name in names)
    layers = sorted({match[1] for match in matches if match})
    return facts | {"unquantised": _UNQUANTISED_IN_0_1} | ({"layers": layers} if layers else {})


def model_record_of(info: Json) -> Json:
    """tunefork.json, for a run's model that was saved without one. `info` is the run's upgraded run.json."""
    digests = (each["digest"] for each in info["inputs"] if (each["setting"], each["kind"]) == ("model", "base"))
    return {"format": FORMAT, "prompt_format": info["prompt_format"], "base_digest": next(digests, None)}


def upgrade_quantisation(stored: Json) -> Json:
    """base_quantization.json."""
    return {"unquantised": [] if "version" in stored else _UNQUANTISED_IN_0_1} | stored if stored else stored


def upgrade_checkpoint(state: Json, folder: Path) -> Json:
    """state.json. Without a prompt format, the template and the stop tokens have to be found from the data."""
    if is_current(state, folder):
        return state
    return state | {"format": FORMAT, "prompt_format": None, "tensors": list(state["tensors"])}


def upgrade_sweep(sweep: Json, folder: Path) -> Json:
    """sweep.json. What the points were trained from is in their own run.json."""
    if is_current(sweep, folder):
        return sweep
    settings = upgrade_settings(sweep["settings"])
    digests, _ = settings.pop("data's contents", []), settings.pop("images", None)
    sources = [(name, location) for name in ("data", "eval_data") for location in _as_list(settings.get(name))]
    inputs = [
        {"setting": setting, "kind": "records", "location": location, "digest": digest}
        for (setting, location), digest in zip(sources, digests, strict=False)
    ]
    for name in sweep["folders"]:
        if info := _read_json(folder / name / "run.json"):
            digested = (each for each in upgrade_run_info(info, folder / name)["inputs"] if each.get("digest"))
            inputs += [each for each in digested if each not in inputs]
    kept = {
        name: value for name, value in _as_format_1_ran(settings, folder, []).items() if value != settings.get(name)
    }
    return sweep | {"format": FORMAT, "settings": settings, "request": settings, "kept": kept, "inputs": inputs}


def upgrade_predictions(stored: str, path: Path, job: Any, current: Json) -> Json | None:
    """The record beside a file of predictions. Format 1 has one digest of the whole job, which is formed again here.

    If that matches, the file was begun by the `job` at hand, whose record is `current`. Otherwise the result is None.
    """
    if stored.startswith("{"):
        return record if is_current(record := json.loads(stored), path) else None
    source, sources, tokenizer = job.source, job.data_sources, job.source.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs]
    marks = [tokenizer.special_tokens_map, tokenizer.all_special_ids, tokenizer.split_special_tokens]
    described = json.dumps(
        [type(tokenizer).__name__, rules, marks, tokenizer.chat_template], sort_keys=True, default=str
    )
    settings = {"reward" if name == "metric" else name: value for name, value in current["settings"].items()}
    if settings.get("max_new_tokens") == 256:  # That was the default, and defaults were left out.
        del settings["max_new_tokens"]
    if "columns" in settings and (columns := _without_facts(settings.pop("columns"))):
        settings["columns"] = columns
    if settings.get("tools") == ["none"]:  # Format 1 listed no tools unless they were named.
        del settings["tools"]
    tool_files, metric_files = (
        [Path(match[1]) for name in _as_list(settings.get(setting)) if (match := re.fullmatch(r"(.+\.py)(:.+)?", name))]
        for setting in ("tools", "reward")
    )
    parts = [
        [cached_file_digest(each) for each in source.weight_files() if each.suffix != ".json"],
        hashlib.sha256(described.encode()).hexdigest()[:32],
        [each.fingerprint() for each in sources],
        *map(file_digest, tool_files),
        *(tools for each in sources if (tools := each.reading.tools or each.reading.default_tools)),
        list(map(file_digest, metric_files)),
    ]
    if source.needs_tower:
        parts += [
            next(each["digest"] for each in current["inputs"] if each["kind"] == "images"),
            source.processor.identity,
        ]
    digest = hashlib.sha256(json.dumps([parts, settings], sort_keys=True).encode()).hexdigest()
    return current if digest == stored else None


def listing_of(folder: Path) -> Json | None:
    """The list of tunefork's files, for a folder that was written without one. None if tunefork did not write it."""
    run, sweep = _read_json(folder / "run.json"), _read_json(folder / "sweep.json")
    if (run.get("format") == 1 and {"method", "choices"} <= run.keys()) or (folder / ".beginning").is_file():
        return {"kind": "run", "files": [*_files_matching(folder, _RUN_FILES), "trackers/", ".beginning"]}
    if sweep.get("format") == 1 and {"method", "points", "folders"} <= sweep.keys():
        logs = [own for name in sweep["folders"] for own in (f"{name}.log", f".{name}.yaml")]
        return {"kind": "sweep", "files": ["sweep.json", "report.html", *logs], "parts": sweep["folders"]}
    card = folder / "README.md"
    if card.is_file() and re.search(rb"\nA (language|reward) model exported by tunefork\. ", card.read_bytes()):
        return {"kind": "export", "files": _files_matching(folder, _MODEL_FILES)}
    return None


def _files_matching(folder: Path, pattern: str) -> list[str]:
    paths = (path for depth in ("*", "*/*", "*/*/*") for path in folder.glob(depth))
    return [name for path in paths if re.fullmatch(pattern, name := path.relative_to(folder).as_posix())]


def _read_json(path: Path) -> Json:
    """Empty for a file that is absent, or is not one of ours."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
