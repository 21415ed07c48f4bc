"""Replay buffers. `buffer.py` puts the parts together, and is all that an algorithm uses."""
