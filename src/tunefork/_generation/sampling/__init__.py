"""Drawing completions from the policy, on its own device and weights."""

from tunefork._generation.sampling.batching import SamplingRequest
from tunefork._generation.sampling.sampler import Sampler

__all__ = ["Sampler", "SamplingRequest"]
