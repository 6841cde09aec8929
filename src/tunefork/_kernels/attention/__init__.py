"""Attention over a prefix forest, a file for each kernel. `_models/fast/attention.py` plugs it into transformers."""

from tunefork._kernels.attention.base import ForestAttention

__all__ = ["ForestAttention"]
