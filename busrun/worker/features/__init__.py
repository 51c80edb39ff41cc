"""What a worker can do, a file or a folder for each. `session` composes them."""
