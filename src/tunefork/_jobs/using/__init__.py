"""Using a model that no longer trains: `eval` and `chat`. Only `settings` and `display` load without torch."""
