"""The fast paths: where the kernels enter a transformers model, and the check that they agree with its own forward."""
