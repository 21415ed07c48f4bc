"""The Python examples in the README and the docs run."""

import re
import runpy

import pytest
from support.launch import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = {
    f"{page.stem}-{index}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    assert runpy.run_path("example.py", run_name="__main__")
