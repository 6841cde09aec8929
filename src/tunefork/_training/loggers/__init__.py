"""Where a run's metrics go: its folder, the terminal, the report, the trackers and the profiler."""
