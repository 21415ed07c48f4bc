"""Recording one real step, and checking the record."""
