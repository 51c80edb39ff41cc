"""What `inspect` shows of a script's variables. None of the script's code runs for it."""
