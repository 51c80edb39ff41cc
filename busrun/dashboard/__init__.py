"""What `busrun monitor` shows in a terminal."""
