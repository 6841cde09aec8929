"""What scores a completion: built-in checks, users' functions, reward models and a judge."""

from tunefork._generation.rewards.reward_set import RewardSet, Scorer, open_rewards

__all__ = ["RewardSet", "Scorer", "open_rewards"]
