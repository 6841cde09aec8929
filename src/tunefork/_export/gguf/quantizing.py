"""The types in which a GGUF file can store its weights."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tunefork._core.errors import RefusedError
from tunefork._core.phases import phase
from tunefork._export.gguf.engines import run_tool

if TYPE_CHECKING:
    from torch import Tensor

# The gguf library writes these, and llama-quantize all others.
WITHOUT_LLAMA_CPP = ("f32", "f16", "bf16", "q8_0")
_CALIBRATION_WINDOW, _CALIBRATION_WINDOWS = 512, 32


def refuse_unknown_type(kind: str) -> None:
    if kind in WITHOUT_LLAMA_CPP:
        return
    for tool in ("llama-quantize", *["llama-imatrix"] * _needs_importance(kind)):
        if not shutil.which(tool):
            usual = ", ".join(WITHOUT_LLAMA_CPP)
            raise RefusedError(f"--quantize {kind} needs {tool} on the PATH. Install llama.cpp, or use one of {usual}.")
    # Its list grows with each release.
    usage = subprocess.run(["llama-quantize", "--help"], capture_output=True, text=True, errors="replace")
    known = [name.lower() for name in re.findall(r"^\s*\d+\s+or\s+(\w+)", usage.stdout + usage.stderr, re.MULTILINE)]
    if kind not in known:
        raise RefusedError(f"llama-quantize has no type {kind}. Give --quantize one of {', '.join(sorted(known))}.")


def _needs_importance(kind: str) -> bool:
    """The types of the fewest bits need to know which weights matter most."""
    return kind.startswith(("iq1", "iq2", "iq3")) or kind == "q2_k_s"


def rounded_as(kind: str, weight: "Tensor") -> "Tensor":
    """A weight in fp32, as a file of a type in `WITHOUT_LLAMA_CPP` holds it."""
    import gguf

    stored, values = gguf.GGMLQuantizationType[kind.upper()], weight.detach().float()
    if weight.ndim < 2 or weight.shape[-1] % gguf.GGML_QUANT_SIZES[stored][0]:
        return values
    return values.new_tensor(gguf.dequantize(gguf.quantize(values.numpy(), stored), stored))


@phase("quantising")
def quantize(whole: Path, file: Path, kind: str, texts: Iterable[str], context_length: int) -> None:
    """Works in the folder of the `whole` file. The `texts` show which weights matter, where the type needs that."""
    # The tools write the names of their inputs into the file, so those are relative.
    scratch, options, way_out = whole.parent, [], "--quantize q8_0 does without it"
    if _needs_importance(kind):
        window, text = min(_CALIBRATION_WINDOW, context_length), "\n".join(texts)
        # llama-imatrix needs two windows of tokens, and a token seldom has over 16 characters.
        (scratch / "prompts.txt").write_text(text * -(-32 * window // len(text)), encoding="utf-8")
        command = ["llama-imatrix", "--model", whole.name, "--file", "prompts.txt", "--output", "importance.gguf"]
        command += ["--ctx-size", str(window), "--chunks", str(_CALIBRATION_WINDOWS), "--parse-special", "--no-ppl"]
        run_tool("llama-imatrix", command, scratch, way_out)
        options = ["--imatrix", "importance.gguf"]
    run_tool("llama-quantize", ["llama-quantize", *options, whole.name, str(file), kind], scratch, way_out)
