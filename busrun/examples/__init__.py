"""The jobs that the configs in configs/ run."""
