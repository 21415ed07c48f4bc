"""The intermediate representation: ops on strided memory, guards, and trees of traces."""
