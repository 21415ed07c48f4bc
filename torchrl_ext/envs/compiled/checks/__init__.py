"""Holds the programs to the real env: before they are used, and while they run."""
