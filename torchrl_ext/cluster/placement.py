"""What a learner needs of the cluster, and reserving it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray

from torchrl_ext.config.run import RayConfig
from torchrl_ext.devices.resolve import BACKENDS, ray_resource_for_auto
from torchrl_ext.errors import RunError, UsageError

Bundle = dict[str, float]


class Placement(NamedTuple):
    """Where the learners of a run go.

    Attributes:
        group: A Ray placement group.
        first: The index of rank 0's bundle in it. The other ranks' bundles follow.
        bundle: The resources of each learner and its helpers.
    """

    group: Any
    first: int
    bundle: Bundle


def learner_bundle(config: RayConfig, device: str) -> Bundle:
    """A learner's CPUs, those of its helpers, and its share of an accelerator."""
    resources, kind = config.resources, device.strip().lower()
    if kind != "auto" and kind not in BACKENDS:
        raise UsageError(
            "Ray picks each learner's accelerator, so device must be auto or one of "
            f"{', '.join(BACKENDS)}, not {device!r}."
        )
    shares = {"GPU": resources.gpu, "NPU": resources.npu}
    if all(share is None for share in shares.values()):
        nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
        wanted = ray_resource_for_auto(nodes) if kind == "auto" else BACKENDS[kind].ray_resource
        shares = {wanted: 1.0} if wanted else {}
    return {"CPU": resources.cpu + config.helpers} | {n: s for n, s in shares.items() if s}


@contextmanager
def reserved(bundles: list[Bundle], timeout: float | None, embedded: bool) -> Iterator[Any]:
    """A placement group of these bundles. An embedded cluster never grows, so is not waited for."""
    need: Counter[str] = Counter()
    for bundle in bundles:
        need.update(bundle)
    supply = ray.cluster_resources()
    if embedded and any(amount > supply.get(name, 0) + 1e-9 for name, amount in need.items()):
        raise shortage(bundles, None)
    group = ray.util.placement_group(bundles)
    try:
        if not ray.wait([group.ready()], timeout=timeout)[0]:
            raise shortage(bundles, timeout)
        yield group
    finally:
        ray.util.remove_placement_group(group)


def shortage(bundles: list[Bundle], waited: float | None) -> RunError:
    nodes = [_amounts(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    remedy = "Ask for less with ray.learners, ray.helpers or ray.resources"
    return RunError(
        f"The cluster cannot hold the learners{f' (waited {waited:g} s)' if waited else ''}. "
        f"Need: {len(bundles)} x {_amounts(bundles[-1])}, each on one node. "
        f"Supply: {', '.join(f'{count} x {node}' for node, count in Counter(nodes).items())}, "
        f"of which {_amounts(ray.available_resources())} is free. "
        f"{remedy}{', or set ray.timeout=null to wait for an autoscaler' if waited else ''}."
    )


def _amounts(resources: Mapping[str, float]) -> str:
    named = (f"{name}: {resources[name]:g}" for name in ("CPU", "GPU", "NPU") if name in resources)
    return f"{{{', '.join(named)}}}"
