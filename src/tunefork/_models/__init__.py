"""Models as training sees them: loading and saving, adapters, quantisation, memory and the fast paths."""
