"""Runs as one HTML page that needs nothing else. Drawn from their folders alone, without torch."""

from tunefork._runs.report.page import write_report

__all__ = ["write_report"]
