"""One module for each command: its Python function, `main` for the command line, and what it prints."""
