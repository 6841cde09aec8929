"""The commands' work: the only layer where settings become objects."""
