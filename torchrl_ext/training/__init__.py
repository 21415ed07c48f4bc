"""One run: its config, its loop, and what it leaves in its directory."""
