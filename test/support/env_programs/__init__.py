"""Random Gymnasium envs as source text, rich in what can make a compiler silently wrong.

`grammar` has the templates that all programs use. `subjects`, `arrays` and `objects` have those
that come with a kind of action or state, and `writer` fills them in. To print a program, in the
folder `test`: `python -m support.env_programs SEED`.
"""

from support.env_programs.writer import INFO_KEYS, Program, generate, raises

__all__ = ["INFO_KEYS", "Program", "generate", "raises"]
