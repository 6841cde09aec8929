"""The training methods: a folder for each, with its settings, objective and loss. `methods.py` lists them."""
