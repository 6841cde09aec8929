"""What scores a completion: built-in checks, users' functions and reward models."""

from tunefork._rewards.importing import forget_functions_in_files, name_functions
from tunefork._rewards.panel import Rewards, Scorer, open_rewards

__all__ = ["Rewards", "Scorer", "forget_functions_in_files", "name_functions", "open_rewards"]
