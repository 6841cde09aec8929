"""The hot operators, as functions of tensors. `_models/fast/` puts them into a model and checks them there.

`candidates.py` lists each operator's kernels, and `trials.py` checks and times one of them.
"""
