"""Rewrites of a tree, and the two passes that turn it into instructions over planned memory."""
