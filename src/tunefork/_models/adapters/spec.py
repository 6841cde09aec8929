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
    data: Dataset
    device: Device
    precision: Precision
    _: KW_ONLY
    ranks: Ranks = ALONE
    # Only the outline is wanted, on the meta device: by a dry run, and under FSDP by every rank but the first.
    empty: bool = False
    # A reward model is wanted.
    score_head: bool = False
    # JSON that run.json keeps under `adapter`. A resumed run finds here what its first start wrote.
    notes: dict[str, Any] = field(default_factory=dict)
    # The run resumes from a checkpoint, which is about to replace the weights that train.
    has_checkpoint: bool = False
