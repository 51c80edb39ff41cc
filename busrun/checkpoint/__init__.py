"""Checkpoints on disk, and the files that lie beside them."""
