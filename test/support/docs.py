"""Does what the docs say, as a reader would."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

from support.launch import ROOT, free_port

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """The language and the text of each block, and the file that it is to be saved as."""
    found = re.findall(r"(?s)(?:as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", page.read_text())
    return [(language, text, name) for name, language, text in found]


def commands(text):
    return [line for line in text.replace("\\\n", "").splitlines() if line and line[0] != "#"]


def follow(name, leaving_out="device=cuda", only_edited=False):
    """Follows a page in the current folder, and returns what each command has printed.

    With `only_edited`, the commands before the page's first diff are left out.
    """
    waiting = only_edited
    printed, saved = [], None
    for language, text, file in blocks(ROOT / "docs" / name):
        if file:
            (saved := Path(file)).write_text(text)
        elif language == "diff":
            old, new = ("".join(re.findall(rf"(?m)^[{sign}](.*\n)", text)) for sign in "-+")
            code = saved.read_text()
            assert old in code
            saved.write_text(code.replace(old, new) if old else code + new)
            waiting = False
        elif waiting:
            continue
        elif language == "bash":
            printed += [_shell(line) for line in commands(text) if not re.search(leaving_out, line)]
        else:
            assert language == "text" and printed[-1].endswith(text), printed[-1]
    return printed


def _shell(line):
    variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    variables |= dict.fromkeys(("PET_MASTER_ADDR", "PET_LOCAL_ADDR"), "127.0.0.1")
    variables["PET_MASTER_PORT"] = str(free_port())
    done = subprocess.run(
        line, shell=True, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_docstring(thing):
    """What an assignment prints, such as the progress of training, is not compared."""
    test = doctest.DocTestParser().get_doctest(
        thing.__doc__, {"__name__": "__main__"}, thing.__name__, None, None
    )
    for example in test.examples:
        example.want = example.want or "...\n" * bool(re.search(r"= t(rain|une)\(", example.source))
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed
