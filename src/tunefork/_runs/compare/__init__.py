"""Do two runs agree? Judged from their folders alone, without torch."""

from tunefork._runs.compare.verdict import compare_runs

__all__ = ["compare_runs"]
