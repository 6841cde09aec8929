"""Deciding which weights train. peft does each method and owns the file format."""
