"""An export's result in words, for the terminal and the model card."""

import re
import shlex
from pathlib import Path
from typing import Any

from tunefork._core.terminal import printable, stdout


def print_export(result: dict[str, Any]) -> None:
    step = "" if result["step"] is None else f" of step {result['step']:,}"
    lines = [
        f"Wrote the model{step} to {result['out']}: {result['bytes'] / 1e6:,.1f} MB.",
        *([f"dtype: {result['dtype']} ({result['dtype_reason']})"] if result["format"] == "transformers" else []),
        *describe_gap(result),
    ]
    if result.get("pushed"):
        lines.append(f"Uploaded it to {result['pushed']}")
    if result["prompt_template"]:
        lines.append(f"It was trained on prompts of the form {result['prompt_template']!r}. Send yours in that form.")
    lines += ["To serve it:", *(f"  {command}" for command in result["serve"])]
    stdout.print(printable("\n".join(lines)))


def serving_commands(result: dict[str, Any], base: str) -> list[str]:
    """One for each engine that fits the export."""
    out = Path(result["out"])
    folder, name = shlex.quote(str(out)), re.sub(r"[^a-z0-9]+", "-", out.name.lower()).strip("-") or "model"
    if result["format"] == "gguf":
        file, modelfile = (shlex.quote(str(out / each)) for each in ("model.gguf", "Modelfile"))
        return [f"llama-server --model {file} --temp 0", f"ollama create {name} -f {modelfile} && ollama run {name}"]
    if result["format"] == "adapter":
        return [f"vllm serve {shlex.quote(base)} --enable-lora --lora-modules {name}={folder}"]
    if result["compared"] == "scores":
        return [f"vllm serve {folder} --runner pooling"]
    return [f"vllm serve {folder}", f"transformers serve {folder}"]


def describe_gap(result: dict[str, Any]) -> list[str]:
    lines = [
        f"Largest gap from the trained model's {result['compared']}, on {result['tokens']} tokens: "
        f"{result['gap']:.2e}. Rounding explains up to {result['limit']:.2e}."
    ]
    if (share := result["share_of_effect"]) is not None:
        lines.append(
            f"In root mean square the gap is {result['rms_gap']:.2e}, "
            f"which is {100 * share:.3g}% of the adapter's own effect of {result['rms_effect']:.2e}."
        )
    if result.get("checked"):
        in_f16 = "" if result["quantize"] == "f16" else f", and {result['f16_logprob_gap']:.4f} in f16"
        lines.append(
            f"llama.cpp gives the trained text and token ids for {result['prompts']} prompts. "
            f"Its mean gap in log-probability is {result['logprob_gap']:.4f} in {result['quantize']}{in_f16}."
        )
    elif result["format"] == "gguf":
        lines.append("The GGUF file is unchecked: llama.cpp was not installed.")
    return lines
