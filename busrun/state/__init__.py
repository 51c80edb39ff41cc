"""What a worker saves and restores: checkpoints, random state, the data position and weights."""
