"""tunefork beside TRL. Only the modules in `children` may import torch; `process` says why."""
