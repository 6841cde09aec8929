"""Writing a merged model as model.gguf and a Modelfile, and having the engines check them."""

import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import say, warn
from tunefork._export.gguf.architectures import Architecture, family_problem
from tunefork._export.gguf.check import Reference, check_in_ollama, check_labels, check_prompts, server_command, serving
from tunefork._export.gguf.converter import SCRIPT, Converted, find_converter
from tunefork._export.gguf.engines import EngineError, ollama_server, run_tool
from tunefork._export.gguf.modelfile import modelfile
from tunefork._export.gguf.prompting import Prompting
from tunefork._export.gguf.quantizing import WITHOUT_LLAMA_CPP, quantize
from tunefork._export.gguf.vocabulary import Vocabulary, describe_roles
from tunefork._export.serving import served_name
from tunefork._export.usage import Usage
from tunefork._models.source import is_multimodal
from tunefork._models.structure import has_score_head

FILE, MODELFILE = "model.gguf", "Modelfile"
# Of the mean gap in log-probability. f16 shows whether the file is right, and the others what their rounding costs.
_LIMIT_IN_F16, _LIMIT_IF_QUANTISED, _NOTABLE_IF_QUANTISED = 0.05, 2.0, 0.3
# Ollama is checked on only two prompts. Granite 4 350M has a gap of 0.08 there, and of 0.015 in llama.cpp.
_LIMIT_IN_OLLAMA = 0.2
# An engine takes memory for its whole context, and llama.cpp rounds that up to a multiple of the step.
_USUAL_CONTEXT, _CONTEXT_STEP = 8192, 256
# What the file of a model without a limit, such as Mamba, gives as its context.
_ANY_LENGTH = 2**20
# The largest activations are those of the first token, and of the first delimiters.
_TOKENS_FOR_RANGES = 128
# llama.cpp's flash attention sums in f16 on a CPU, which can show after thousands of tokens.
_PLAIN_ATTENTION = ("--flash-attn", "off")
# Otherwise llama.cpp would round keys, values and attention to f16.
_IN_F32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", *_PLAIN_ATTENTION)


class GgufExport:
    def __init__(self, usage: Usage, out: Path) -> None:
        """Refuses what it can without the weights."""
        self._usage, self._out, source = usage, out, usage.source
        if problem := "it is a reward model" if source.is_reward_model else usage.long_rope_problem:
            raise _refusal(problem)
        self._architecture: Architecture | None = None
        self._vocabulary: Vocabulary | None = None
        if not (problem := family_problem(config := source.config.get_text_config())):
            self._architecture = Architecture(config, usage.needs_long_factors)
        elif not (find_converter() and shutil.which("llama-server")):
            raise RefusedError(
                f"tunefork does not write this model as GGUF itself: {problem}. "
                f"Put llama.cpp's {SCRIPT} and llama-server on the PATH, and it converts and checks with those."
            )
        try:
            self._vocabulary = Vocabulary(source.tokenizer)
        except RefusedError:
            if self._architecture:
                raise
        self._prompting, self._notes = Prompting(usage), []
        self._options = self._prompting.server_options
        self._options += self._architecture.server_options if self._architecture else []
        self._max_context = self._longest_right_context()
        # With room for as much again, since a conversation goes on.
        wanted = -(-max(_USUAL_CONTEXT, 2 * usage.length_bound) // _CONTEXT_STEP) * _CONTEXT_STEP
        self._context = min(self._max_context or wanted, wanted)
        if is_multimodal(source.config):
            self._notes.append("The file holds the text model, so the engines refuse images.")

    def _longest_right_context(self) -> int | None:
        """Past it, llama.cpp would compute otherwise than transformers. None for a model without a limit."""
        usage, window = self._usage, self._architecture.window if self._architecture else None
        limit = usage.source.context_length
        if window and limit and window < limit:
            if (usage.longest or 0) > window:
                raise _refusal(
                    f"llama.cpp has no sliding window for its family, and its longest record of {usage.longest:,} "
                    f"tokens is over the window of {window:,}"
                )
            limit = window
        threshold = None if usage.needs_long_factors else usage.long_rope_threshold
        return min(filter(None, [limit, threshold]), default=None)

    def write(self, model: Any, folder: Path, kind: str) -> dict[str, Any]:
        """Gives what was measured, and the commands that serve the export."""
        if has_score_head(model):
            raise _refusal("it is a reward model")
        self._options += _IN_F32 if kind == "f32" else ()
        can_check = bool(shutil.which("llama-server"))
        result = dict.fromkeys(["f16_logprob_gap", "logprob_gap", "ollama_prompts", "ollama_logprob_gap"])
        result |= {"quantize": kind, "context_length": self._context, "checked": can_check, "prompts": 0}
        # Beside the export, since the system's temporary folder may be too small for a model.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            whole = self._write_files(model, folder / FILE, Path(scratch), kind, can_check)
            if can_check:
                say("Checking the file in llama.cpp.")
                result |= self._check(model, whole, folder / FILE)
            else:
                warn("The file is unchecked, since llama-server is not on the PATH. Install llama.cpp to check it.")
            result |= self._offer_to_ollama(model, folder, Path(scratch), result["logprob_gap"], kind)
        commands = [shlex.join(server_command(self._out / FILE, self._context, self._options))]
        if (folder / MODELFILE).exists():
            commands.append(f"{shlex.join(self._create_in_ollama(self._out))} && ollama run {served_name(self._out)}")
        return result | {"serve": commands, "notes": self._notes}

    def _write_files(self, model: Any, file: Path, scratch: Path, kind: str, can_check: bool) -> Path:
        """Gives a file without quantisation, where the check or llama-quantize needs one."""
        whole_kind = "f32" if kind == "f32" else "f16"
        whole = file if kind == whole_kind else scratch / "whole.gguf"
        cases = [*self._usage.record_cases, *self._usage.fixed_cases]
        weights: Architecture | Converted
        if self._architecture:
            weights = self._architecture.of(model, cases[0].ids[:_TOKENS_FOR_RANGES])
        else:
            weights = Converted(model, self._usage, scratch, whole_kind)
        is_direct = kind in WITHOUT_LLAMA_CPP and bool(self._architecture)
        if can_check or not is_direct or whole == file:
            self._write_file(weights, whole, whole_kind)
        if whole != file and is_direct:
            self._write_file(weights, file, kind)
        elif whole != file:
            decode = self._usage.source.tokenizer.decode
            quantize(whole, file, kind, (case.prompt + decode(case.reply_ids) for case in cases), self._context)
        return whole

    def _write_file(self, weights: Architecture | Converted, path: Path, kind: str) -> None:
        """The list of tensors comes first in the file, and then they are converted one at a time."""
        writer, tensors = gguf.GGUFWriter(path, weights.name), weights.listing(kind)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_context_length(self._max_context or _ANY_LENGTH)
        weights.describe(writer)
        rows = next(each.shape[0] for each in tensors if each.name == "token_embd.weight")
        if self._vocabulary:
            self._vocabulary.describe_pieces(writer, rows, self._prompting.adds_space)
        elif isinstance(weights, Converted):
            weights.describe_pieces(writer)
        describe_roles(writer, rows, self._prompting, self._usage.written_ids)
        writer.add_chat_template(self._prompting.jinja())
        for each in tensors:
            size = int(np.prod(gguf.quant_shape_to_byte_shape(each.shape, each.type)))
            writer.add_tensor_info(each.name, each.shape, np.dtype(np.float32), size, each.type)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for values in weights.values(kind):
                writer.write_tensor_data(values)
        finally:
            writer.close()

    def _check(self, model: Any, whole: Path, file: Path) -> dict[str, Any]:
        usage = self._usage
        cases, reference = [*usage.record_cases, *usage.fixed_cases], Reference.of(model, usage, self._context)
        with serving(whole, self._context, self._options) as server:
            check_prompts(server, cases, self._prompting)
            check_labels(server, usage)
            gap = reference.gap_in(server)
        if gap > _LIMIT_IN_F16 and _PLAIN_ATTENTION[0] not in self._options:
            self._options += _PLAIN_ATTENTION
            with serving(whole, self._context, self._options) as server:
                gap = reference.gap_in(server)
        whole_gap = _within(_LIMIT_IN_F16, gap, "Try --quantize f32, or use --format transformers")
        if whole != file:
            with serving(file, self._context, self._options) as server:
                gap = _within(_LIMIT_IF_QUANTISED, reference.gap_in(server), "Use a finer --quantize")
            if gap > _NOTABLE_IF_QUANTISED:
                warn(f"Quantising moves the log-probabilities by {gap:.2f}, which may change the replies.")
        return {"prompts": len(cases), "f16_logprob_gap": whole_gap, "logprob_gap": gap}

    def _offer_to_ollama(self, model: Any, folder: Path, scratch: Path, gap: float | None, kind: str) -> dict[str, Any]:
        """Leaves a Modelfile in the `folder`, unless Ollama is known not to serve the model as trained."""
        try:
            if self._architecture and self._architecture.server_options:
                raise EngineError("Ollama has no setting for this model's YaRN.")
            prompts = self._usage.prompts
            if self._usage.source.config.get_text_config().model_type == "gemma4_text" and (
                prompts.tools or prompts.around_prompt
            ):
                raise EngineError("It writes Gemma 4's prompts itself, without the run's tools and prompt template.")
            (folder / MODELFILE).write_text(modelfile(self._prompting, self._context), encoding="utf-8")
            if not shutil.which("ollama"):
                self._notes.append("The Modelfile is unchecked, since ollama is not on the PATH.")
                return {}
            say("Checking the Modelfile in Ollama.")
            with ollama_server(scratch) as (server, client):
                run_tool("ollama create", self._create_in_ollama(folder), scratch, "Its words follow", client)
                found = check_in_ollama(server, served_name(self._out), model, self._usage, self._prompting)
            limit = _LIMIT_IN_OLLAMA + (0 if kind in ("f16", "f32") else 4 * (gap or _LIMIT_IF_QUANTISED))
            if found.logprob_gap is not None and not found.logprob_gap <= limit:
                raise EngineError(f"Its log-probabilities differ from the trained model's by {found.logprob_gap:.3f}.")
        except EngineError as error:
            (folder / MODELFILE).unlink(missing_ok=True)
            self._notes.append(
                f"There is no Modelfile, since Ollama cannot serve this model as trained. {error.problem}"
            )
            return {}
        return {"ollama_prompts": found.matching, "ollama_logprob_gap": found.logprob_gap}

    def _create_in_ollama(self, folder: Path) -> list[str]:
        return ["ollama", "create", served_name(self._out), "-f", str(folder / MODELFILE)]


def _refusal(problem: str) -> RefusedError:
    return RefusedError(f"This model cannot be written as GGUF: {problem}. Export it with --format transformers.")


def _within(limit: float, gap: float, way_out: str) -> float:
    if not gap <= limit:
        raise RunFailedError(
            f"In llama.cpp the log-probabilities differ from the trained model's by {gap:.3f}, and the limit is "
            f"{limit}. Nothing was written. {way_out}."
        )
    return gap
