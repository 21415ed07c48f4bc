"""What a run leaves on the disk: checkpoints, its config, tables and plots."""
