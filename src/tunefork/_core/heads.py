"""`Head`: what a model that writes no text makes of a whole text."""

import re
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from tunefork._core.sequences import Takes

# One of the labels, any number of them, a number, a reranker's or an encoder's reward score, or an embedding.
Kind = Literal["label", "labels", "number", "relevance", "reward", "vector"]
Pooling = Literal["cls", "mean", "lasttoken"]
Label = str | list[str]

_TAKES: dict[Kind, Takes] = {"relevance": "relevance", "reward": "whole_pairs", "vector": "queries"}
_NAMES = {"relevance": "a reranker", "reward": "a reward model", "vector": "an embedding model"}
# In the order in which sentence-transformers looks for them.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Head(BaseModel):
    """It is a part of the `PromptFormat`, so it is saved with each model and checkpoint."""

    model_config = ConfigDict(frozen=True)

    kind: Kind
    labels: list[str] = []
    # Whether a record is a pair of texts.
    takes_pairs: bool = False
    # In tokens. Longer texts are cut, in training and afterwards alike.
    max_length: int | None = None
    # The rest is for embeddings, as sentence-transformers has it.
    pooling: Pooling = "mean"
    normalises: bool = True
    prompts: dict[str, str] = {}
    default_prompt: str | None = None

    @property
    def takes(self) -> Takes:
        return _TAKES.get(self.kind, "classes")

    @property
    def name(self) -> str:
        return _NAMES.get(self.kind, "a classifier")

    def has_outputs_of(self, other: "Head | None") -> bool:
        """Whether the weights of the `other` serve this one."""
        return bool(other and (self.kind == "vector", self.labels) == (other.kind == "vector", other.labels))

    def prompt_for(self, role: Literal["query", "document"]) -> str:
        names = (*_PROMPT_NAMES[role], self.default_prompt)
        return next((self.prompts[name] for name in names if name in self.prompts), "")

    def target_of(self, label: Label) -> np.ndarray:
        """A label's index, a row of 0 and 1 for several labels, or a number."""
        if self.kind == "labels":
            return np.isin(self.labels, labels_in(label)).astype(np.float32)
        assert isinstance(label, str)
        return np.array(self.labels.index(label)) if self.kind == "label" else np.array(float(label), np.float32)


def labels_in(label: Label) -> list[str]:
    """A table's cell lists several labels with commas, semicolons or bars between them."""
    return label if isinstance(label, list) else [each.strip() for each in re.split("[,;|]", label) if each.strip()]
