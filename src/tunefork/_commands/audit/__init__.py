"""Finding vendor-bound code in any Python project, by its syntax tree. Nothing that is read is run."""

from tunefork._commands.audit.display import print_audit
from tunefork._commands.audit.report import audit_paths

__all__ = ["audit_paths", "print_audit"]
