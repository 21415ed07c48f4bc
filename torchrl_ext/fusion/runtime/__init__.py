"""Running a compiled step: its instructions, memory, outputs and callbacks."""
