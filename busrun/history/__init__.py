"""Reading what a bus has kept, from its coordinator or from its directory alike."""
