"""Sampling completions from the policy, and scoring them with rewards."""
