"""Noticing that a loop is far overdue, and saying where it stands."""
