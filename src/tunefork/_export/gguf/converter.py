"""For a family that tunefork does not write itself: the weights as llama.cpp's own converter lays them out."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tunefork._core.terminal import say
from tunefork._export.gguf.architectures import StoredTensor
from tunefork._export.gguf.engines import run_tool
from tunefork._export.usage import Usage
from tunefork._models.saving import save_model

SCRIPT = "convert_hf_to_gguf.py"


def find_converter() -> str | None:
    """In a checkout of llama.cpp, the script need not be executable."""
    return shutil.which(SCRIPT, os.R_OK)


class Converted:
    """Stands in for an `Architecture`. Its tensors have the one type that the converter was asked for."""

    def __init__(self, model: Any, usage: Usage, scratch: Path, kind: str) -> None:
        say(f"Converting with llama.cpp's {SCRIPT}.")
        merged, file = scratch / "merged", scratch / "converted.gguf"
        save_model(model, usage.source, usage.prompts, merged)
        command = [sys.executable, str(find_converter()), str(merged), "--outfile", str(file), "--outtype", kind]
        run_tool(SCRIPT, command, scratch, "Use --format transformers, or a newer llama.cpp")
        shutil.rmtree(merged)
        self._reader = gguf.GGUFReader(file)
        self.name: str = self._reader.fields[gguf.Keys.General.ARCHITECTURE].contents()

    def describe(self, writer: Any) -> None:
        own_context = gguf.Keys.LLM.CONTEXT_LENGTH.format(arch=self.name)
        for name in self._reader.fields:
            if name.startswith(f"{self.name}.") and name != own_context:
                self._copy(name, writer)

    def describe_pieces(self, writer: Any) -> None:
        """As `Vocabulary` does, for a tokenizer that it does not know."""
        keys = gguf.Keys.Tokenizer
        for name in (keys.MODEL, keys.PRE, keys.LIST, keys.MERGES, keys.SCORES, keys.ADD_PREFIX):
            if name in self._reader.fields:
                self._copy(name, writer)

    def _copy(self, name: str, writer: Any) -> None:
        field = self._reader.fields[name]
        writer.add_key_value(name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)

    def listing(self, kind: str) -> list[StoredTensor]:
        tensors = self._reader.tensors
        return [StoredTensor(each.name, tuple(each.shape[::-1].tolist()), each.tensor_type) for each in tensors]

    def values(self, kind: str) -> Iterator[np.ndarray]:
        return (each.data for each in self._reader.tensors)
