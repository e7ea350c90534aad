"""A folder of results holds one run's files, and never loses the user's."""

import hashlib
import json
import zipfile

import pytest

import qopt
from qopt.formats.folders import ResultsFolder


def write(root, files, kind="dump", **options):
    with ResultsFolder(root, kind, **options).replaced() as draft:
        for name, text in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)


def visible(root):
    files = (path for path in root.rglob("[!.]*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_text() for path in files}


def test_a_run_replaces_all_of_the_last_and_nothing_else(tmp_path):
    write(tmp_path, {"a": "1", "old/b": "1", "shared/c": "1"})
    write(tmp_path, {"d": "1"}, kind="witnesses")
    (tmp_path / "shared/notes").write_text("mine")
    write(tmp_path, {"a": "2"})
    assert visible(tmp_path) == {"a": "2", "d": "1", "shared/notes": "mine"}
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize("name, cause", [("a", "has changed"), ("b", "did not write")])
def test_the_users_work_stops_the_run(tmp_path, name, cause):
    write(tmp_path, {"a": "1", "c": "1"})
    (tmp_path / name).write_text("mine")
    before = visible(tmp_path)
    with pytest.raises(qopt.Error, match=cause):
        ResultsFolder(tmp_path, "dump", ["b"])
    with pytest.raises(qopt.Error, match=cause):
        write(tmp_path, {"b": "2"})
    assert visible(tmp_path) == before


def test_a_failure_changes_nothing(tmp_path):
    write(tmp_path, {"a": "1"})
    before = sorted(tmp_path.rglob("*"))
    for root in (tmp_path, tmp_path / "new/deep"):
        with pytest.raises(KeyError), ResultsFolder(root, "dump").replaced() as draft:
            (draft / "a").write_text("2")
            raise KeyError
    assert sorted(tmp_path.rglob("*")) == before and visible(tmp_path) == {"a": "1"}


def test_nothing_outside_the_folder_is_touched(tmp_path):
    (root := tmp_path / "out").mkdir()
    (tmp_path / "a").write_text("mine")
    (root / "link").symlink_to(tmp_path)
    with pytest.raises(qopt.Error, match="link: qopt did not write it"):
        write(root, {"link/b": "1"})
    for name in ("../a", "link/a", str(tmp_path / "a")):
        record = {name: hashlib.sha256(b"mine").hexdigest()}
        (root / ".dump-by-qopt.json").write_text(json.dumps(record))
        with pytest.raises(qopt.Error):
            write(root, {})
    assert (tmp_path / "a").read_text() == "mine" and not (tmp_path / "b").exists()


def test_results_without_a_record_are_archived(tmp_path):
    (tmp_path / "a").write_text("perhaps edited")
    write(tmp_path, {"a": "2"}, recognize=lambda root: [root / "a", root / "gone"])
    (path,) = tmp_path.glob("earlier-*.zip")
    with zipfile.ZipFile(path) as archive:
        assert archive.read("a") == b"perhaps edited"
    assert (tmp_path / "a").read_text() == "2"


def test_results_that_are_folders_have_nothing_beside_them(tmp_path):
    write(tmp_path, {"a/x": "1", "b/x": "1"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
    write(tmp_path / "c", {"x": "another run's"})
    write(tmp_path, {"b/y": "2"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "c"]
    assert visible(tmp_path) == {"b/y": "2", "c/x": "another run's"}
