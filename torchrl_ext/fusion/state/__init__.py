"""The Python state that a step can reach: finding, comparing, undoing and saving it."""
