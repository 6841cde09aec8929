"""A model's `Head` in its files: tunefork's record, a classifier's config, or sentence-transformers' modules."""

import json
from pathlib import Path
from typing import Any, get_args

from tunefork._core.errors import RefusedError
from tunefork._core.heads import Head, Kind, Pooling
from tunefork._models.location import ModelLocation, read_json, refusing_unreadable
from tunefork._models.repository import Repository

ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert")
_PROBLEMS: dict[Kind, str] = {
    "label": "single_label_classification",
    "labels": "multi_label_classification",
    "number": "regression",
}
_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_MODULES, _TRANSFORMER, _PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"


def is_encoder(config: Any) -> bool:
    return config.model_type in ENCODERS and not getattr(config, "is_decoder", False)


def saved_head(location: ModelLocation) -> Head | None:
    """None for a language model, for a decoder's reward model, and for an encoder that has no head yet."""
    if location.record or location.adapter:
        stored = location.record.get("prompt_format", {}).get("head")
        return Head.model_validate(stored) if stored else None
    files = location.base_files
    with refusing_unreadable(files.name):
        config = read_json(files, "config.json")
        architecture = "".join(config.get("architectures") or ())
        if architecture.endswith("ForSequenceClassification"):
            return _of_classifier(config)
        # Asking the hub for a file takes a moment, which a language model is spared.
        may_embed = not architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
        return _of_modules(files) if may_embed or not files.commit or "embed" in files.name.lower() else None


def _of_classifier(config: dict[str, Any]) -> Head | None:
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    if len(names) > 1:
        kind: Kind = "labels" if config.get("problem_type") == _PROBLEMS["labels"] else "label"
        return Head(kind=kind, labels=[str(names[str(index)]) for index in range(len(names))])
    if config.get("model_type") not in ENCODERS:
        return None
    is_number = config.get("problem_type") == _PROBLEMS["number"]
    return Head(kind="number") if is_number else Head(kind="relevance", takes_pairs=True)


def _of_modules(files: Repository) -> Head | None:
    modules: Any = read_json(files, _MODULES)
    if not modules:
        return None
    kinds = [each["type"].rpartition(".")[2] for each in modules]
    is_plain = kinds in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) and not modules[0]["path"]
    pooling = read_json(files, f"{modules[1]['path']}/config.json") if is_plain else {}
    modes = [
        next((mode for mode, own in _POOLING_KEYS.items() if own == key), key)
        for key, is_on in pooling.items()
        if key.startswith("pooling_mode_") and is_on
    ] or [str(pooling.get("pooling_mode"))]
    transformer, prompting = read_json(files, _TRANSFORMER), read_json(files, _PROMPTS)
    prompts = {name: text for name, text in (prompting.get("prompts") or {}).items() if text}
    unsupported = {
        f"the modules {', '.join(kinds)}": not is_plain,
        f"the pooling {modes}": is_plain and (len(modes) > 1 or modes[0] not in get_args(Pooling)),
        "a pooling that leaves out the prompt": prompts and not pooling.get("include_prompt", True),
        "do_lower_case": transformer.get("do_lower_case"),
        "a similarity other than the cosine": prompting.get("similarity_fn_name") not in (None, "cosine")
        and len(kinds) < 3,
    }
    if reason := next((name for name, holds in unsupported.items() if holds), None):
        raise RefusedError(
            f"{files.name} is an embedding model with {reason}, which tunefork cannot keep. Use one with mean, cls or "
            "last-token pooling, and at most a normalisation after that."
        )
    return Head.model_validate(
        {
            "kind": "vector",
            "pooling": modes[0],
            "normalises": "Normalize" in kinds,
            "prompts": prompts,
            "default_prompt": prompting.get("default_prompt_name"),
            "max_length": transformer.get("max_seq_length"),
        }
    )


def module_files(files: Repository) -> list[Path | None]:
    """What an embedding model's pooling, prompts and length are read from."""
    modules: Any = read_json(files, _MODULES)
    return files.files([_MODULES, _TRANSFORMER, _PROMPTS, f"{modules[1]['path']}/config.json"])


def describe_in_config(head: Head, config: Any) -> None:
    """So that transformers builds this head, and its pipeline and `CrossEncoder` read it as `predict` does."""
    if head.kind == "vector":
        return
    config.id2label = dict(enumerate(head.labels or ["LABEL_0"]))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = _PROBLEMS.get(head.kind)
    for name in ("sbert_ce_default_activation_function", "sentence_transformers"):
        vars(config).pop(name, None)


def write_modules(head: Head, width: int, folder: Path) -> None:
    """In the form that every version of sentence-transformers reads."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if head.normalises else {})
    files = {
        _MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width}
        | {key: mode == head.pooling for mode, key in _POOLING_KEYS.items()},
        _TRANSFORMER: {"max_seq_length": head.max_length, "do_lower_case": False},
        _PROMPTS: {
            "prompts": head.prompts | {"query": head.prompt_for("query"), "document": head.prompt_for("document")},
            "default_prompt_name": head.default_prompt if head.default_prompt in head.prompts else None,
            "similarity_fn_name": "cosine",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
