"""The probes, which `catalogue.py` lists by name."""
