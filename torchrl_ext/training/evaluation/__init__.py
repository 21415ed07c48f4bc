"""Whole episodes of the deterministic policy: their returns, and videos."""
