"""Weights for evaluators, and early stopping."""
