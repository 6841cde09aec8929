"""The settings of the methods that learn from judged replies."""

from tunefork._config import TrainSettings


class DpoSettings(TrainSettings):
    """DPO"""


class KtoSettings(TrainSettings):
    """KTO"""


class RewardSettings(TrainSettings):
    """Reward model"""
