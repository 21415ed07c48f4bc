"""Before a run: its memory, its device, its number of envs, and whether the device works."""
