"""Models as training sees them: loading, adapters, and the fast paths with their plain twins."""
