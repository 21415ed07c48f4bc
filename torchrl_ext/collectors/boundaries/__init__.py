"""Where a step is cut, so that Python calls a simulator and a graph runs the rest."""
