"""All that the building of a model and its adapter may depend on."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from tunefork._config import TrainSettings
from tunefork._data import Dataset
from tunefork._devices import Device, Precision
from tunefork._distributed.ranks import ALONE, Ranks
from tunefork._models.source import ModelSource


@dataclass(frozen=True)
class ModelSpec:
    source: ModelSource
    settings: TrainSettings
    # None where `notes` already holds all that the data decides, as when a checkpoint is opened.
    dataset: Dataset | None
    device: Device
    precision: Precision
    _: KW_ONLY
    ranks: Ranks = ALONE
    # Only the outline is wanted, on the meta device: by a dry run, and under FSDP by every rank but the first.
    empty: bool = False
    # A reward model is wanted.
    score_head: bool = False
    # What was decided when the adapter was first built, which run.json keeps under `adapter`: its `tokens`, EVA's
    # `ranks`, CPT's `context`, and any fixed `layers`. Building fills in what is missing.
    notes: dict[str, Any] = field(default_factory=dict)
    # The run resumes from a checkpoint, which is about to replace the weights that train.
    has_checkpoint: bool = False

    @property
    def data(self) -> Dataset:
        assert self.dataset is not None, "the notes lack something that only the data can decide"
        return self.dataset
