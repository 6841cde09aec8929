"""Drawing completions from the policy, on its own device and weights."""

from tunefork._sampling.sampler import Sampler
from tunefork._sampling.waves import Request

__all__ = ["Request", "Sampler"]
