"""Turns a function over TensorDicts into a flat graph, and replays it. See docs/fusion.md."""
