"""One module or folder for each command. `report` has none: it is `_runs/report/`, which training also calls."""
