"""How much memory a step takes, and the token budget that follows from it."""
