"""Behaviour cloning, and how other algorithms go on from a clone."""
