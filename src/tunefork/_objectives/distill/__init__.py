"""Distillation: learning a teacher's distribution."""
