"""A copy of a worker's checkpoints and records in a bucket, kept by a process of its own. It loads no torch."""
