"""Checks of a device and a model. Each returns choices, and leaves what it checked as it was."""
