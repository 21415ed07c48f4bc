"""Library functions written in plain Python, which the compiler reads as it reads an env's code."""
