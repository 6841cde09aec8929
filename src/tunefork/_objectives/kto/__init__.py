"""Kahneman-Tversky optimisation, on replies that are labelled good or bad."""
