"""`migrate`: a TRL, axolotl or LLaMA-Factory config as tunefork's settings."""
