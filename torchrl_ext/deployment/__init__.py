"""A trained policy, read back from a run: to evaluate, to call and to export."""
