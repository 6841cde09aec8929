"""Deciding which weights train. The modules and the file format are peft's, so peft alone loads what a run saves."""
