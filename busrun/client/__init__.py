"""Commands and subscriptions, from the asking side."""
