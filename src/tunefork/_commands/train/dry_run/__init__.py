"""`--dry-run`: the steps, tokens and memory of a run, worked out without its weights."""
