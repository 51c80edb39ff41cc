"""Trainer and Evaluator: the worker's loop with hooks, for people who would rather not write it."""
