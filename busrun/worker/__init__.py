"""The training process's side: the safe point, the loops around it and the link to the bus."""
