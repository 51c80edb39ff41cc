"""`call` and `load_weights`."""
