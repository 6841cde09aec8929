"""Translating the configs of TRL, axolotl and LLaMA-Factory."""
