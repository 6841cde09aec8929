"""Training methods. Each tells the one loop what a step's loss is."""

from tunefork._objectives.sft import Sft

OBJECTIVES = {"sft": Sft}
