"""A trainer as a site of a federation."""
