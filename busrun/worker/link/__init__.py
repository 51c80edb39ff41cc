"""A worker's connection to the bus, and the records and weights that cross it."""
