"""Finding vendor-bound code in Python files and notebooks."""
