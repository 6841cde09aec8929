"""The hot operators, as functions of tensors. `_models/fast/` puts them into a model and checks them there."""
