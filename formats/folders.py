"""A folder of results, which holds one run's files and may hold the user's own beside them."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import Error
from ..guard import AnyPath, claim
from ..stopping import stoppable
from ..text import printable
from .files import write_bytes, write_text, writing_errors


class ResultsFolder:
    """A hidden record has each file's checksum, and only a file that still matches is replaced.

    Making one refuses what can be known before the work, and changes nothing.
    """

    def __init__(
        self,
        path: AnyPath,
        kind: str,
        names: Iterable[str] = (),
        recognize: Callable[[Path], Iterable[Path]] = lambda _: (),
    ) -> None:
        """Each `kind` of result has its own record. `names` are known to be needed.

        `recognize` finds such results in a folder with no record. Nothing shows whether they were
        edited, so they are moved to an archive.
        """
        self.path, self._role, self._recognize = Path(path), f"the {kind}", recognize
        self._record_name = f".{kind}-by-qopt.json"
        self._inner_record_name = f".{kind}-above-by-qopt.json"
        with writing_errors(path):
            nearest = next(x for x in (self.path, *self.path.parents) if os.path.lexists(x))
            TemporaryDirectory(prefix=".qopt-", dir=nearest).cleanup()
            claim(path, self._role)
            self._check_room([self.path / name for name in names], self._earlier())

    @contextmanager
    def replaced(self) -> Generator[Path]:
        """An empty folder. If the block succeeds, its files replace all of the earlier run's."""
        missing = [x for x in (self.path, *self.path.parents) if not x.exists()]
        try:
            with stoppable(), writing_errors(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                with TemporaryDirectory(prefix=".qopt-", dir=self.path) as draft:
                    yield Path(draft)
                    self._commit(Path(draft))
        finally:
            _remove_if_empty(missing)

    def _commit(self, draft: Path) -> None:
        # A manifest lies above the files that it describes, so it goes first and comes last.
        files = sorted((x for x in draft.rglob("*") if x.is_file()), key=_depth, reverse=True)
        sums = {file.relative_to(draft).as_posix(): _checksum(file) for file in files}
        earlier = sorted(self._earlier(), key=_depth)
        self._check_room([self.path / name for name in sums], earlier)
        records = self._records()
        if earlier and not records:
            self._archive(earlier)
        for file in (removed := [*earlier, *records]):
            file.unlink()
        inner = {x for file in removed for x in file.parents if self.path in x.parents}
        _remove_if_empty(sorted(inner, key=_depth, reverse=True))
        if not sums:
            return
        for name in sums:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with write_text(self._record_for(sums), self._role) as record:
            print(json.dumps(sums, indent=1, sort_keys=True), file=record)
        for name in sums:
            (draft / name).replace(self.path / name)

    def _record_for(self, names: Collection[str]) -> Path:
        """If all results are folders, it lies in the first: scripts take any entry for a result."""
        if all("/" in name for name in names):
            return self.path / min(names).partition("/")[0] / self._inner_record_name
        return self.path / self._record_name

    def _records(self) -> list[Path]:
        found = [self.path / self._record_name, *self.path.glob(f"*/{self._inner_record_name}")]
        return list(filter(self._is_inside, found))

    def _earlier(self) -> list[Path]:
        """The earlier run's files that are still there."""
        if records := self._records():
            sums = {file: x for record in records for file, x in self._read_record(record).items()}
            files = [file for file in sums if os.path.lexists(file)]
            for file in files:
                if not self._is_inside(file) or _checksum(file) != sums[file]:
                    raise _in_the_way(file, "it has changed since qopt wrote it")
        else:
            files = [x for x in dict.fromkeys(self._recognize(self.path)) if self._is_inside(x)]
        for file in files:
            claim(file, self._role)
        return files

    def _read_record(self, record: Path) -> dict[Path, str]:
        try:
            sums = json.loads(record.read_bytes())
            return {self.path / name: checksum for name, checksum in sums.items()}
        except (ValueError, AttributeError, RecursionError):
            raise _in_the_way(record, "it is damaged") from None

    def _is_inside(self, file: Path) -> bool:
        """A plain file that no link or `..` leads to."""
        if not file.is_relative_to(self.path) or not file.is_file():
            return False
        return file.resolve() == self.path.resolve() / file.relative_to(self.path)

    def _check_room(self, files: Iterable[Path], earlier: Iterable[Path]) -> None:
        ours = set(earlier)
        for file in files:
            claim(file, self._role)
            for folder in (x for x in file.parents if self.path in x.parents):
                if folder.is_symlink() or folder.is_file():
                    raise _in_the_way(folder, "qopt did not write it")
            if os.path.lexists(file) and file not in ours:
                raise _in_the_way(file, "qopt did not write it")

    def _archive(self, files: Iterable[Path]) -> None:
        path = self.path / f"earlier-{os.urandom(4).hex()}.zip"
        with (
            write_bytes(path) as stream,
            zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
        ):
            for file in files:
                archive.write(file, file.relative_to(self.path))


def _in_the_way(path: Path, reason: str) -> Error:
    return Error(f"{printable(str(path), 1000)}: {reason}; move it, or choose another folder")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _depth(path: Path) -> int:
    return len(path.parts)


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
