"""Other stacks, and the processes that run them."""
