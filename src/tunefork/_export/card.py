"""An export in words: the commands that serve it, and a model card, which may be published and so names no path."""

import re
from pathlib import Path
from typing import Any

import yaml

from tunefork._config import flag
from tunefork._core.heads import Head
from tunefork._core.terminal import printable
from tunefork._export.trained import Trained
from tunefork._job.prompt_format import PromptFormat
from tunefork._models.location import BASE_FOLDER
from tunefork._models.source import notes_on_context, published_auto_class
from tunefork._models.structure import has_score_head
from tunefork._runs.folder import Run

_TASKS = {"vector": "sentence-similarity", "relevance": "text-ranking"}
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
            "trained on NF4-rounded weights, which the export holds": trained.is_quantised,
        }
        adapter = ", ".join(trait for trait, holds in traits.items() if holds)
    prompts = trained.prompt_format
    head = trained.source.head
    auto_class = "" if head else published_auto_class(trained.source.config).__name__
    return {
        "auto_class": auto_class,
        "head": head,
        "base": base if is_on_hub else Path(base).name,
        "is_on_hub": is_on_hub,
        "adapter": adapter,
        "adapter_notes": notes_on_context(trained.source),
        "compared": "scores" if has_score_head(model) else "logits",
        "task": "image-text-to-text" if trained.source.processor else "text-generation",
        "prompt_format": trained.prompt_format,
        # The saved chat template applies a prompt template that has one field.
        "prompt_template": None
        if prompts.around_prompt and trained.source.tokenizer.chat_template
        else next(filter(None, prompts.prompt_templates), None),
    }


def loader_of(head: Head) -> str:
    loaders = {
        "vector": "sentence-transformers' `SentenceTransformer`",
        "relevance": "sentence-transformers' `CrossEncoder`",
    }
    return loaders.get(head.kind, "transformers' `AutoModelForSequenceClassification`")


def write_card(folder: Path, model: dict[str, Any], run: Run | None, result: dict[str, Any]) -> None:
    is_reward_model = result["compared"] == "scores"
    header = {
        "library_name": {"adapter": "peft"}.get(result["format"], result["format"]),
        "pipeline_tag": "text-classification" if is_reward_model else model["task"],
        **({"base_model": model["base"]} if model["is_on_hub"] else {}),
        "tags": ["tunefork"],
    }
    kind = "A reward model" if is_reward_model else "A language model"
    loader = f"transformers' `{'AutoModelForSequenceClassification' if is_reward_model else model['auto_class']}`"
    if head := model["head"]:
        kind, loader = head.name.capitalize(), loader_of(head)
        header["pipeline_tag"] = _TASKS.get(head.kind, "text-classification")
    loading = {"gguf": "llama.cpp and Ollama load it", "adapter": "peft loads it on its base model"}
    if (folder / BASE_FOLDER).is_dir():
        loading["adapter"] = f"Load the model in `{BASE_FOLDER}/`, and give it to `PeftModel.from_pretrained`"
    stored = result.get("quantize", result["dtype"])
    facts = [f"Base model: {_code(model['base'])}", f"Adapter: {model['adapter']}", f"Weights: {stored}"]
    facts += model["adapter_notes"] if result["format"] == "adapter" else []
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_code(Path(result['out']).name)}",
        f"{kind} exported by tunefork. " + loading.get(result["format"], f"{loader} loads it") + ".",
        _list(facts),
        *(["## Training", _list(_training(run, result["step"], model["prompt_format"]))] if run else []),
        "## Agreement with the trained model",
        "The weights were compared with the trained model on a fixed text, both computing in fp32.",
        _list(describe_gap(result)),
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _training(run: Run, step: int, prompts: PromptFormat) -> list[str]:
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
    if prompts.tools:
        tools = (str(each.get("function", each).get("name")) for each in prompts.tools)
        lines.append(f"Prompted with the tools {', '.join(map(_code, tools))}")
    # The model answers as it was trained only under the same prompt.
    given = [
        ("system", prompts.system),
        *(("prompt_template", each) for each in prompts.prompt_templates),
        ("template_args", prompts.template_args),
    ]
    lines += [f"Prompted with {flag(name)} {_code(str(value))}" for name, value in given if value]
    latest = {line["split"]: line for line in run.metrics if line["step"] <= step}
    evaluated = "Held-out" if info.get("is_held_out", True) else "Evaluated on records that were trained, the"
    for split, label in (("train", "Training"), ("eval", evaluated)):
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


def describe_gap(result: dict[str, Any]) -> list[str]:
    lines = [
        f"Largest gap from the trained model's {result['compared']}, on {result['tokens']} tokens: "
        f"{result['gap']:.2e}. Rounding explains up to {result['limit']:.2e}."
        + (" That is before quantising." if result.get("quantize") not in (None, "f16", "f32") else "")
    ]
    if (share := result["share_of_effect"]) is not None:
        lines.append(
            f"In {result.get('quantize') or result['dtype']}, the gap's root mean square is {result['rms_gap']:.2e}, "
            f"which is {100 * share:.3g}% of {result['effect_of']}'s own effect of {result['rms_effect']:.2e}."
        )
    if result.get("checked"):
        is_rounded = result["quantize"] not in ("f16", "f32")
        in_f16 = f", and {result['f16_logprob_gap']:.4f} in f16" if is_rounded else ""
        lines.append(
            f"llama.cpp gives the trained text and token ids for {result['prompts']} prompts. "
            f"Its mean gap in log-probability is {result['logprob_gap']:.4f} in {result['quantize']}{in_f16}."
        )
    elif result["format"] == "gguf":
        lines.append("The GGUF file is unchecked: llama.cpp was not installed.")
    if result.get("ollama_prompts") is not None:
        gap = result["ollama_logprob_gap"]
        measured = "It gave no log-probabilities." if gap is None else f"Its mean gap in log-probability is {gap:.4f}."
        lines.append(f"Ollama gives the trained text for {result['ollama_prompts']} prompts. {measured}")
    return lines
