"""How the ranks of one worker come to one safe point, and act there as one."""
