"""The work of `split`: reading rows, grouping near-duplicates, drawing the test side, and writing both."""
