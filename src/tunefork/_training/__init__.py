"""The one training loop (`loop.py`) and its parts."""
