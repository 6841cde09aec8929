"""What every other package builds on: errors, token sequences, the prefix forest, files and the terminal."""
