"""docs/tutorial.md: its commands print what it shows."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from qopt.cli.opt import main

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def shows(shown, printed):
    """Lines may be wrapped anywhere, and `...` stands for any text."""
    parts = (" ".join(part.split()) for part in re.split(r"^\.\.\.$", shown, flags=re.MULTILINE))
    return re.fullmatch(".*".join(map(re.escape, parts)), " ".join(printed.split()))


def follow(page, capfd):
    """Do as the page says, and give each command's exit status."""
    plugin, statuses = Path("one_scale.py"), []
    for kind, text in re.findall(r"^```(\w*)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if kind == "python":
            plugin.write_text(text)
        elif kind == "diff":
            old, new = (line[1:] for line in text.splitlines())
            plugin.write_text(plugin.read_text().replace(old, new))
        else:
            line, shown = text.replace("\\\n", "").split("\n", 1)
            command, _, copy = line.partition(" | tee ")
            prompt, program, *arguments = shlex.split(command)
            assert (kind, prompt, program) == ("console", "$", "qopt-opt")
            statuses.append(main(arguments))
            out, err = capfd.readouterr()
            assert shows(shown, err + out), f"{line} printed:\n{err}{out}"
            if copy:
                Path(copy).write_text(out)
    return statuses


@pytest.fixture(autouse=True)
def beside_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").mkdir()
    shutil.copy(ROOT / "examples/qdq-conv.mlir", "examples")


def test_the_tutorial_gives_what_it_shows(capfd):
    *before, faulty, mended = follow(PAGE, capfd)
    assert (set(before), faulty, mended) == ({0}, 1, 0)


def test_a_stale_number_is_noticed(capfd):
    with pytest.raises(AssertionError, match="convert-torch-to-qint"):
        follow(PAGE.replace("[[96], [-64]]", "[[96], [-65]]"), capfd)
