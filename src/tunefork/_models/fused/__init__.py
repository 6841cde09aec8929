"""Common layers as few autograd functions, which make fewer passes over memory and keep less of it."""

from tunefork._models.fused.forwards import fused_forwards

__all__ = ["fused_forwards"]
