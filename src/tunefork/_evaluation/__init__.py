"""The work of `eval`, `predict` and `chat`."""
