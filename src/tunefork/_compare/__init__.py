"""Do two runs agree? Judged from their folders alone, without torch."""

from tunefork._compare.display import print_comparison
from tunefork._compare.verdict import compare_runs

__all__ = ["compare_runs", "print_comparison"]
