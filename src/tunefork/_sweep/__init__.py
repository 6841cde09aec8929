"""The work of `sweep`: one run for each point of a grid of settings, and the best of them."""
