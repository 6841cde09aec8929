"""The model card. It is meant to be published, so it names files and never says where they are."""

import re
from pathlib import Path
from typing import Any

import yaml

from tunefork._commands.export.display import describe_gap
from tunefork._commands.export.trained import Trained
from tunefork._config import flag
from tunefork._core.terminal import printable
from tunefork._models.source import published_auto_class
from tunefork._models.structure import has_score_head
from tunefork._runs.folder import Run

_COUNTS = ("rows", "kept", "cut", "dropped", "skipped", "held_out", "tokens", "trained_tokens")
_NOT_METRICS = re.compile(r"step|lr|grad_norm|seconds|records|utilisation|.*(tokens|_bytes|_per_second)")


def describe_model(trained: Trained, run: Run | None) -> dict[str, Any]:
    """What the card says of the model. Merging leaves no trace of the adapter, so this comes before."""
    model = trained.model
    config = model.active_peft_config if hasattr(model, "peft_config") else None
    base = run.config["model"] if run and not config else trained.source.base
    is_on_hub = not Path(base).is_absolute() and not Path(base).exists()
    adapter = "none: every weight was trained"
    if config:
        is_eva = bool(run and run.config["adapter"] == "eva") or config.init_lora_weights == "eva"
        traits = {
            "DoRA" if config.use_dora else "EVA" if is_eva else "LoRA": True,
            f"rank {config.r}": True,
            f"alpha {config.lora_alpha:g}": True,
            "ranks that differ by layer": config.rank_pattern and not config.target_parameters,
            "on the experts too": config.target_parameters,
            "rank-stabilised": config.use_rslora,
            "trained token rows": config.trainable_token_indices,
            "trained on and merged into NF4-rounded weights": trained.is_quantised,
        }
        adapter = ", ".join(trait for trait, holds in traits.items() if holds)
    auto_class = published_auto_class(trained.source.config).__name__
    return {
        "auto_class": auto_class,
        "base": base if is_on_hub else Path(base).name,
        "is_on_hub": is_on_hub,
        "adapter": adapter,
        "compared": "scores" if has_score_head(model) else "logits",
        "task": "image-text-to-text" if trained.source.processor else "text-generation",
        "served_base": trained.source.base,
        "prompt_template": run.config.get("prompt_template") if run else None,
    }


def write_card(folder: Path, model: dict[str, Any], run: Run | None, result: dict[str, Any]) -> None:
    is_reward_model = result["compared"] == "scores"
    header = {
        "library_name": {"adapter": "peft"}.get(result["format"], result["format"]),
        "pipeline_tag": "text-classification" if is_reward_model else model["task"],
        **({"base_model": model["base"]} if model["is_on_hub"] else {}),
        "tags": ["tunefork"],
    }
    kind = "reward" if is_reward_model else "language"
    loader = "AutoModelForSequenceClassification" if is_reward_model else model["auto_class"]
    loading = {"gguf": "llama.cpp and Ollama load it", "adapter": "peft loads it on its base model"}
    stored = result.get("quantize", result["dtype"])
    facts = [f"Base model: {_code(model['base'])}", f"Adapter: {model['adapter']}", f"Weights: {stored}"]
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_code(Path(result['out']).name)}",
        f"A {kind} model exported by tunefork. "
        + loading.get(result["format"], f"transformers' `{loader}` loads it")
        + ".",
        _list(facts),
        *(["## Training", _list(_training(run, result["step"]))] if run else []),
        "## Agreement with the trained model",
        "The weights were compared with the trained model on a fixed text, both computing in fp32.",
        _list(describe_gap(result)),
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _training(run: Run, step: int) -> list[str]:
    info, config = run.info, run.config
    names = [config["data"]] if isinstance(config["data"], str) else config["data"]
    lines = [
        f"Method: {_code(info['method'])}, {step:,} steps of {config['batch_size']:,} records in {info['precision']}",
        f"Data: {', '.join(_code(Path(name).name if Path(name).is_absolute() else name) for name in names)}",
        f"Data fingerprint: {_code(info['data']['fingerprint'])}",
        "Counts: " + ", ".join(f"{info['data'][name]:,} {name.replace('_', ' ')}" for name in _COUNTS),
    ]
    if teacher := config.get("teacher"):
        name, replies = (
            Path(teacher).name if Path(teacher).is_absolute() else teacher,
            "its own" if config["on_policy"] else "the data's",
        )
        lines.append(f"Teacher: {_code(name)}, on {replies} replies. The teacher's licence may bind this model too")
    if tools := info.get("tools"):
        lines.append(f"Prompted with the tools {', '.join(_code(each['function']['name']) for each in tools)}")
    # The model answers as it was trained only under the same prompt.
    for name in ("system", "prompt_template", "template_args"):
        lines += [f"Prompted with {flag(name)} {_code(str(config[name]))}"] if config.get(name) else []
    latest = {line["split"]: line for line in run.metrics if line["step"] <= step}
    for split, label in (("train", "Training"), ("eval", "Held-out")):
        if line := latest.get(split):
            metrics = (
                f"{_code(name)} {value:.4g}"
                for name, value in line.items()
                if type(value) in (float, int) and not _NOT_METRICS.fullmatch(name)
            )
            lines.append(f"{label} figures at step {line['step']:,}: {', '.join(metrics)}")
    return lines


def _list(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _code(text: str) -> str:
    """A code span that nothing in `text` can end, so that no part of it is taken for Markdown or HTML."""
    text = printable(text).replace("\n", "\\n")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
