"""Takes a definition out of a user's training script, without running the script again.

What the script computed for it, such as parsed arguments, was noted as *constants* when it ran:
assignments in one line of text, as in "WIDTH = 32; args = Namespace(wind=0.5)".
"""

from torchrl_ext.scripts.script import GUARD, Script
from torchrl_ext.scripts.values import PRELUDE

__all__ = ["GUARD", "PRELUDE", "Script"]
