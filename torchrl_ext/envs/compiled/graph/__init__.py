"""The graph of one env's step: straight code over flat arrays, and the back ends that run it."""
