"""Users' tools and rewards in processes of their own, where they overlap training and can be ended."""
