"""Real Ray, kept to loopback: its usage reports and its look-ups of outside addresses are off.

The settings are repeated from the package, so that a mistake there lets no test reach outside.
"""

import pytest


@pytest.fixture(autouse=True, scope="module")
def _loopback(tmp_path_factory, pytestconfig):
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", "http://127.0.0.1:9/")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_worker_niceness", "0")  # Other tests run beside these.
        patch.delenv("RAY_ADDRESS", raising=False)
        if "ray" in pytestconfig.getoption("--extras"):  # It may have read the variable already.
            patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        yield


@pytest.fixture(scope="module")
def cluster(_loopback):
    """A head without resources, two nodes of one logical GPU, and one of a logical NPU."""
    import ray
    from ray.cluster_utils import Cluster

    common = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **common})
    nodes.add = lambda **more: nodes.add_node(num_cpus=3, **common, **more)
    try:
        for more in ({"num_gpus": 1}, {"num_gpus": 1}, {"resources": {"NPU": 1}}):
            nodes.add(**more)
        ray.init(nodes.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()
