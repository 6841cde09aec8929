"""Testing a device against the CPU: all of it for `tunefork doctor`, and the part that a run needs before it starts."""
