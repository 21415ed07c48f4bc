"""Reads an env's source, for all envs at once: both arms of an `if` run, each under its condition.

Constants stay Python's own values. `values.py` and `objects.py` have all other kinds.
"""
