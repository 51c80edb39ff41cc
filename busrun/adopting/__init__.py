"""`busrun adopt`: finding a script's training loops without running it, and writing busrun into them."""
