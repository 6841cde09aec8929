"""Models as training sees them: loading, saving, memory, and the fast paths with their plain twins."""
