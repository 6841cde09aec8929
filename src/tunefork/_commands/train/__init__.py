"""The training commands, such as `sft`, and `resume`."""
