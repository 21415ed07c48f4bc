"""The docs are true: their examples run, and what they list is what the code has."""

import ast
import re
import runpy
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import reference
from support.docs import PAGES, blocks, commands, follow, run_docstring
from support.launch import ROOT

from torchrl_ext.cli import main
from torchrl_ext.config.loading import load_config
from torchrl_ext.config.run import ALGORITHM_CONFIGS
from torchrl_ext.config.schema import leaves
from torchrl_ext.config.sweep import load_sweep

EXAMPLES = {
    f"{page.stem}-{index}": text
    for page in PAGES
    for index, (language, text, _) in enumerate(blocks(page))
    if language == "python"
}
# Those of `tune` and `NewtonEnv` run with the tests of their extras.
PUBLIC = {
    name: getattr(module, name)
    for module in (import_module(f"torchrl_ext{path}") for path in reference.MODULES[:-1])
    for name in module.__all__
    if name != "tune"
}
FOLLOWED = ("speed-up-a-script", "train-your-env", "scale-up", "workflow", "algorithms")
NEEDS_MORE = (
    r"^s?run|^torchrun|cuda|ray\.|isaaclab:|mjlab:"  # Of these, only the config is checked.
)


def arguments_of(line):
    """What a shell line passes to our command. Those that test/cli runs are left out."""
    words = shlex.split(re.sub(r".*torchrl[-_]ext |.*", "", line, count=1), comments=True)
    return [] if {"--help", "doctor", "explain", "size"} & {*words} else words


def has_commands(page):
    scripts = [text for language, text, _ in blocks(page) if language == "bash"]
    return any(arguments_of(line) for script in scripts for line in commands(script))


WITH_COMMANDS = [page for page in PAGES if page.stem not in FOLLOWED and has_commands(page)]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_reference_is_up_to_date_and_whole():
    pages = reference.pages()
    assert all(page.read_text() == text for page, text in pages.items()), "Run `make docs`."
    whole = "".join(pages.values())
    for line in (ROOT / "test/public.txt").read_text().splitlines():
        name = re.sub(r"^(class|preset|key|sweep key) | ?(\(|--).*", "", line)
        assert re.search(rf"[` ]({name}|{name.rpartition('.')[2]})[`(\n]", whole), line


def test_each_key_that_a_page_names_exists():
    keys = {key for name in ALGORITHM_CONFIGS for key, *_ in leaves(load_config(name))}
    keys |= {key.rpartition(".")[0] for key in keys} | {"env.position", "env.rollout"}
    pattern = r"`((?:algo|model|env|eval|checkpoint|distributed|ray)\.[\w.]*\w)[`=]"
    named = {key for page in PAGES for key in re.findall(pattern, page.read_text())}
    assert {key for key in named - keys if not key.startswith("env.kwargs.")} == set()


def test_each_reason_for_a_slower_path_is_explained():
    rows = re.findall(r"(?m)^\| (`.*?) \|", page := (ROOT / "docs/not-fast.md").read_text())
    rows.append(page.partition("## A fault of ours")[2].partition(" mean ")[0])
    phrases = re.findall("`(.*?)`", " ".join(rows))
    givers, missing = ("Unfusable", "NeedsHost", "refuse", "_refuse"), []
    errors = set((ROOT / "torchrl_ext/envs/compiled").rglob("*.py"))  # Its `refuse` raises.
    for path in set((ROOT / "torchrl_ext").rglob("*.py")) - errors:
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and ast.unparse(call.func).split(".")[-1] in givers:
                parts = (n.value for n in ast.walk(call) if isinstance(n, ast.Constant))
                text = "".join(map(str, parts))
                missing += [text] * (len(text) > 15 and not any(p in text for p in phrases))
    assert not missing


@pytest.mark.slow
def test_the_script_that_is_to_be_sped_up_runs(capsys):
    """For one of its 20 iterations. It is TorchRL's code alone, and slow."""
    script = blocks(ROOT / "docs/speed-up-a-script.md")[0][1]
    exec(script.replace("total_frames=20 * 2048", "total_frames=2048"), {"__name__": "__main__"})
    assert capsys.readouterr().out.count("frames/s") == 1


@pytest.mark.slow
def test_a_script_is_sped_up():
    *lines, _, _ = follow("speed-up-a-script.md", only_edited=True)[-1].splitlines()
    assert max(map(float, re.findall(r"return (\d+)", "\n".join(lines)))) > 200


@pytest.mark.slow
def test_an_env_is_trained_and_deployed():
    assert float(follow("train-your-env.md")[2].split()[-1]) < 0.2


@pytest.mark.slow
def test_the_work_around_a_run_can_be_followed(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    Path("reach.py").write_text(blocks(ROOT / "docs/train-your-env.md")[0][1])
    for language, code, _ in blocks(ROOT / "docs/workflow.md"):
        if language == "bash":
            assert main(shlex.split(*commands(code))[1:]) == 0
        else:
            exec(code, {"__name__": "__main__"})
    assert float(capsys.readouterr().out.split()[-1]) > -8


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.stem)
def test_the_commands_of_a_page_run_in_small(page):
    for language, text, file in blocks(page):
        if file:
            Path(file).write_text(text)
            assert file != "sweep.yaml" or load_sweep(file).trials
        for line in commands(text) if language == "bash" else ():
            words = arguments_of(line)
            if words[:1] == ["train"]:
                words = [w for w in words if not re.match("total_frames=|settings_from=", w)]
                words += ["total_frames=256", "eval={episodes: 1, max_steps: 9}", "fuse=false"]
                words += ["--print-config"] * bool(re.search(NEEDS_MORE, line))
            if words:
                assert main(words) == 0, line


@pytest.mark.slow
@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_without_a_warning(name):
    Path("example.py").write_text(EXAMPLES[name])
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_of_a_docstring(name):
    run_docstring(PUBLIC[name])
