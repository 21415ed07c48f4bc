"""Hooks on the nodes that accumulate gradients. No attribute leads there, so no walk finds them."""

from __future__ import annotations

import torch
from torch.utils.hooks import RemovableHandle

from torchrl_ext.fusion import Snapshot

_probes = 0  # The hooks that `find_hooked` has registered.


def count_hooks() -> int:
    """How many hooks of any kind the program has ever registered."""
    return RemovableHandle.next_id - _probes


def find_hooked(snapshot: Snapshot) -> str | None:
    """The path of a gradient whose `AccumulateGrad` node has a hook."""
    global _probes
    with torch.inference_mode(False):
        for i, leaf in snapshot.gradients.items():
            is_differentiable = leaf.is_floating_point() or leaf.is_complex()
            if not (leaf.is_leaf and is_differentiable) or leaf.is_inference():
                continue
            was = leaf.requires_grad  # The function may thaw it for a while.
            node = torch.autograd.graph.get_gradient_edge(leaf.requires_grad_()).node
            leaf.requires_grad_(was)
            for register in (node.register_prehook, node.register_hook):
                _probes += 1
                with register(lambda *_: None) as handle:  # Only a handle shows the hooks.
                    if len(handle.hooks_dict_ref() or ()) > 1:
                        return snapshot.slots[i].path
    return None
