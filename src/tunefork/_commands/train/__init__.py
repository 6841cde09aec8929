"""The training commands, such as `sft`."""
