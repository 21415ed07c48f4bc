"""What a read of an OmegaConf config, such as Hydra's, depends on.

Each value lies in a node with a dozen further objects, which say what may be assigned to it. A walk
leaves those out, so that a config of hundreds of keys stays cheap. Uses private names.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from torchrl_ext.fusion.state.kinds import namespace
from torchrl_ext.fusion.state.refs import AttributeRef, ItemRef, Ref

_CALLS_A_RESOLVER = re.compile(r"\$\{.*:", re.DOTALL)


def is_node(value: Any) -> bool:
    """Whether it is a config or a value of one, laid out as expected. Else all of it is walked."""
    kind = type(value)
    if not str(kind.__module__).startswith("omegaconf.") or not kind.__dictoffset__:
        return False
    names = namespace(value).keys()
    has_contents = "_val" in names or "_content" in names
    return has_contents and names >= {"_parent", "_metadata"} and _resolvers() is not None


def places_in(node: Any) -> Iterator[tuple[str, Ref]]:
    """Those that a read may come to, each with its path from the node."""
    members = namespace(node)
    name = "_val" if "_val" in members else "_content"
    yield f".{name}", ItemRef(members, name)
    contents = members[name]
    is_interpolation = type(contents) is str and "${" in contents
    if name == "_content" or is_interpolation:
        # Flags are inherited, and an interpolation may name any value under the root.
        yield "._parent", ItemRef(members, "_parent")
        yield "._metadata", ItemRef(members, "_metadata")
    if is_interpolation and _CALLS_A_RESOLVER.search(contents):
        yield "(resolvers)", AttributeRef(_resolvers(), "_resolvers")
        yield "(os.environ)", ItemRef(vars(os.environ), "_data")  # For `oc.env`.


def _resolvers() -> Any:
    """The class that holds them, if this version has it."""
    owner = getattr(sys.modules.get("omegaconf.basecontainer"), "BaseContainer", None)
    return owner if hasattr(owner, "_resolvers") else None
