"""Configs, and starting and reaping the processes that they describe."""
