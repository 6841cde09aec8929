"""Direct preference optimisation, and the other losses on pairs."""
