"""Training methods. Each tells the one loop what a step's loss is."""
