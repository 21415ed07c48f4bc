"""Other libraries doing the same work. Each function returns `run()`, which returns frames."""
