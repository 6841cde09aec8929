"""Writing a merged model as model.gguf and a Modelfile, and having llama.cpp check it."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tunefork._config import TrainSettings
from tunefork._core.errors import RunFailedError
from tunefork._core.terminal import say, warn
from tunefork._export.gguf.architectures import Architecture
from tunefork._export.gguf.check import (
    LONGEST_COMPUTED,
    cases_for,
    check_prompts,
    expected_logprobs,
    logprob_gap,
    serving,
)
from tunefork._export.gguf.prompting import Prompting
from tunefork._export.gguf.vocabulary import Vocabulary
from tunefork._job.prompt_format import PromptFormat
from tunefork._models.source import ModelSource
from tunefork._models.structure import is_multimodal

FILE = "model.gguf"
_TYPES = gguf.GGMLQuantizationType
# Of the mean gap in log-probability. f16 shows whether the file is right, and the others what their rounding costs.
_LIMIT_IN_F16, _LIMIT_IF_QUANTISED, _NOTABLE_IF_QUANTISED = 0.05, 2.0, 0.3


class GgufExport:
    def __init__(self, source: ModelSource, prompts: PromptFormat, trained: TrainSettings | None, origin: Path) -> None:
        """Refuses what it can without the weights."""
        self._architecture, self._vocabulary = Architecture(source, origin), Vocabulary(source.tokenizer)
        stops = frozenset({*source.stop_ids, *prompts.stop_ids})
        self._cases = cases_for(source.tokenizer, stops, prompts, trained)
        written = {token for case in self._cases for token in case.reply_ids}
        self._prompting = Prompting(
            source.tokenizer, stops, prompts.system, prompts.template_args, prompts.plain_ending, written
        )
        if is_multimodal(source.config):
            warn("The GGUF file holds the text model, and takes no images.")
        if (context := self._architecture.context_length) < (source.context_length or 0):
            warn(f"llama.cpp has no sliding window for this family, so the file's context is {context:,} tokens.")
        if any(case.asked and case.asked.tools for case in self._cases):
            warn("The Modelfile's template has no tools. Serve this model with llama-server to use them.")

    def write(self, model: Any, folder: Path, kind: str) -> dict[str, Any]:
        """Gives what was measured."""
        self._architecture.config.vocab_size = model.get_input_embeddings().weight.shape[0]
        context, can_check = self._architecture.short_context_length, bool(shutil.which("llama-server"))
        (folder / "Modelfile").write_text(self._prompting.modelfile(context), encoding="utf-8")
        file, half = folder / FILE, folder / (FILE if kind == "f16" else "f16.gguf")
        if can_check or kind != "q8_0":
            self._write_file(model, half, "f16")
        if kind == "q8_0":
            self._write_file(model, file, kind)
        elif kind != "f16":
            _quantize(half, file, kind)
        result = {"quantize": kind, "checked": can_check, "prompts": 0, "f16_logprob_gap": None, "logprob_gap": None}
        if can_check:
            say("Checking the file in llama.cpp.")
            result |= self._check(model, half, file, min(context, 2 * LONGEST_COMPUTED))
        else:
            warn("The file is unchecked, since llama-server is not on the PATH. Install llama.cpp to have it checked.")
        if half != file:
            half.unlink(missing_ok=True)
        return result

    def _check(self, model: Any, half: Path, file: Path, context: int) -> dict[str, Any]:
        positions = expected_logprobs(model, self._cases, context)
        with serving(half, context) as server:
            check_prompts(server, self._cases, self._prompting)
            gap = half_gap = _within(_LIMIT_IN_F16, logprob_gap(server, positions), "Use --format transformers")
        if half != file:
            with serving(file, context) as server:
                gap = _within(_LIMIT_IF_QUANTISED, logprob_gap(server, positions), "Use a finer --quantize")
            if gap > _NOTABLE_IF_QUANTISED:
                warn(f"Quantising moves the log-probabilities by {gap:.2f}, which may change the replies.")
        return {"prompts": len(self._cases), "f16_logprob_gap": half_gap, "logprob_gap": gap}

    def _write_file(self, model: Any, path: Path, kind: str) -> None:
        """The list of tensors comes first in the file, and then they are converted one at a time."""
        writer = gguf.GGUFWriter(path, self._architecture.name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._architecture.describe(writer)
        self._vocabulary.describe(writer, self._architecture.config.vocab_size, self._prompting)
        writer.add_chat_template(self._prompting.jinja())
        for name, tensor in self._architecture.tensors(model):
            stored = _type_of(name, tensor.shape, kind)
            size = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored)))
            writer.add_tensor_info(name, tuple(tensor.shape), np.dtype(np.float32), size, stored)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in self._architecture.tensors(model):
                values = tensor.float().contiguous().numpy()
                writer.write_tensor_data(gguf.quantize(values, _type_of(name, tensor.shape, kind)))
        finally:
            writer.close()


def _type_of(name: str, shape: tuple[int, ...], kind: str) -> Any:
    if len(shape) == 1 or "ffn_gate_inp" in name:  # Norms, biases and routers.
        return _TYPES.F32
    return _TYPES.Q8_0 if kind == "q8_0" and shape[-1] % gguf.GGML_QUANT_SIZES[_TYPES.Q8_0][0] == 0 else _TYPES.F16


def _quantize(half: Path, file: Path, kind: str) -> None:
    done = subprocess.run(["llama-quantize", half, file, kind], capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = "\n".join((done.stdout + done.stderr).splitlines()[-4:])
        raise RunFailedError(f"llama-quantize failed, so nothing was written. --quantize q8_0 does without it.\n{said}")


def _within(limit: float, gap: float, way_out: str) -> float:
    if not gap <= limit:
        raise RunFailedError(
            f"In llama.cpp the log-probabilities differ from the trained model's by {gap:.3f}, and the limit is "
            f"{limit}. Nothing was written. {way_out}."
        )
    return gap
