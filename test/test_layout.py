"""Which part of the source may use which."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import torchrl_ext
from torchrl_ext.config.run import ALGORITHM_CONFIGS

PACKAGE = Path(torchrl_ext.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.name not in ("__init__.py", "__main__.py") or path.parent != PACKAGE
}
# Each may import from the lines below its own.
LAYERS = """
cli
api explain
cluster
training
deployment
runs
algorithms collectors
datasets
modules envs jit
fusion distributed
devices
config
functions upstream lazy scan seeds console switches plan_log
scripts
errors
"""
STAGES = """
__init__
calls loop
loop_account safety_net
audit audit_times numbers
builder
dump ledger reporting
costs
runtime
passes
backends
trace
state
ir
errors options plan
"""


def imports():
    """Pairs of a module and what it imports from the package, both as tuples of names."""
    for module, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom | ast.Import):
                assert not getattr(node, "level", 0), f"{module} has a relative import"
                prefix = [node.module] if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    package, *target = ".".join([*prefix, alias.name]).split(".")
                    if package == "torchrl_ext":
                        yield module, tuple(target)


def upward(pairs, order):
    depth = {name: i for i, line in enumerate(order.splitlines()) for name in line.split()}
    return [(a, b) for a, b in pairs if a[0] != b[0] and depth[a[0]] >= depth[b[0]]]


def test_imports_point_down():
    assert upward(imports(), LAYERS) == []


def test_the_stages_of_fusion_point_down():
    inside = [(a[1:], b[1:]) for a, b in imports() if a[0] == b[0] == "fusion"]
    assert inside and upward(inside, STAGES) == []


def test_fusion_has_one_way_in():
    offered = {b[-1:] for a, b in imports() if a == ("fusion", "__init__")}
    used = {b[1:] for a, b in imports() if a[0] != b[0] == "fusion"}
    assert used == offered


def test_only_the_builder_knows_a_back_end_by_name():
    users = {a for a, b in imports() if b[:2] == ("fusion", "backends") and b[2] != "base"}
    assert {user[1] for user in users} == {"builder", "backends"}


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def test_no_underscore_name_crosses_a_package():
    """A name that several packages define, as for a method of TorchRL's, belongs to each."""
    owners = defaultdict(set)
    for module, tree in SOURCES.items():
        for name in defined_names(tree):
            owners[name].add(module[0])
    crossing = [(a, b) for a, b in imports() if a[0] != b[0] and b[-1].startswith("_")]
    for module, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                homes = owners.get(node.attr, {module[0]})
                crossing += [(module, node.attr)] * (module[0] not in homes)
    assert crossing == []


def compared(module):
    """Each comparison in a module, as source text."""
    nodes = ast.walk(SOURCES[module])
    return [ast.unparse(each) for each in nodes if isinstance(each, ast.Compare | ast.MatchValue)]


def test_only_algorithms_and_config_know_an_algorithm_by_name():
    named = re.compile("|".join(f"'{name}'" for name in ALGORITHM_CONFIGS))
    others = [module for module in SOURCES if module[0] not in ("algorithms", "config")]
    assert [text for module in others for text in compared(module) if named.search(text)] == []
    sections = {("config", name) for name in ("ppo", "off_policy", "distill")}
    assert [(a, b) for a, b in imports() if a in others and b[:2] in sections] == []


def test_only_migrations_know_an_earlier_format():
    others = [module for module in SOURCES if "migrations" not in module]
    old = re.compile(r"(\.version|\['(version|format)'\]) [<>=!]+ \d")
    assert [text for module in others for text in compared(module) if old.search(text)] == []


def test_only_devices_names_a_backend():
    named = re.compile(r"torch\.(backends\.)?(cuda|mps|npu|xpu)\b")
    others = (module for module in SOURCES if module[0] != "devices")
    assert [module for module in others if named.search(ast.unparse(SOURCES[module]))] == []
