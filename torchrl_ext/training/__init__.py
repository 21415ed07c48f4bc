"""The training loop, and what one rank does in it."""
