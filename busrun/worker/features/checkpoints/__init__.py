"""Writing a trainer's checkpoints."""
