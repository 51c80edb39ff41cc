"""What peers say to each other, and what it means. No I/O."""
