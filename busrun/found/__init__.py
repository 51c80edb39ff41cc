"""Finding what a loop carries from one step to the next, saving it, and putting it back."""
