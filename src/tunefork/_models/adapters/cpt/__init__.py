"""Context-aware prompt tuning (Blau et al. 2024, arXiv:2410.17222): the embeddings of a few examples train.

`context.py` chooses the examples, `adapter.py` builds peft's adapter, and `policy.py` has the forward and the loss.
Its limits, and its learning rate, are its row of `ADAPTERS` in `_config/adapters.py`.
"""
