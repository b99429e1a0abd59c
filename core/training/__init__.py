"""A run: its state, the order of its events, its evaluations and its checkpoints."""
