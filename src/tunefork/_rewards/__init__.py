"""What scores a completion: built-in checks, users' functions and reward models."""

from tunefork._rewards.importing import name_functions
from tunefork._rewards.panel import Rewards, Scorer, open_rewards

__all__ = ["Rewards", "Scorer", "name_functions", "open_rewards"]
