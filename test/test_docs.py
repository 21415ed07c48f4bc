"""The Python examples in the README and the docs run."""

import re
import runpy
import shlex

import pytest
from support.launch import ROOT

from torchrl_ext.cli import main

pytestmark = pytest.mark.slow

EXAMPLES = {
    f"{page.stem}-{index}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def test_the_page_on_the_work_around_a_run_can_be_followed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/workflow.md").read_text(), re.DOTALL)
    (tmp_path / "reach.py").write_text(blocks[0][1])
    for language, code in blocks[1:-1]:
        if language == "bash":
            assert main(shlex.split(code.replace("\\\n", ""))[1:]) == 0
        else:
            exec(code, {"__name__": "__main__"})
    assert float(capsys.readouterr().out.split()[-1]) < 0.3


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    assert runpy.run_path("example.py", run_name="__main__")
