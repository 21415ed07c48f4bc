"""Runs and sweeps on Ray."""
