"""Isaac Lab and mjlab, which share an interface."""
