"""EVA: LoRA whose A matrices begin as the principal components of each layer's inputs."""

from tunefork._models.adapters.eva.adapter import with_eva

__all__ = ["with_eva"]
