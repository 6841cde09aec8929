"""A run's folder and its formats, and what reads only the folder: `compare` and the report. No torch."""
