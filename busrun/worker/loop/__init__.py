"""Epochs, batches and steps, and the interface through which a script, a Trainer or a framework drives them."""
