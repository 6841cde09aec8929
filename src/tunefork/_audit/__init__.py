"""Finding vendor-bound code in any Python project, by its syntax tree. Nothing that is read is run."""

from tunefork._audit.display import print_audit
from tunefork._audit.report import audit_paths

__all__ = ["audit_paths", "print_audit"]
