"""`eval --benchmark`: the tasks of lm-evaluation-harness, on our forest and our sampler."""
