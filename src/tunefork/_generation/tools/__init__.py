"""Users' functions as tools, and the episodes in which a model calls them. Only `episodes` needs torch."""
