"""One reader for each file format. Each streams rows, and knows nothing of what their columns mean."""
