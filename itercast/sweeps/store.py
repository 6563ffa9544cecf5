"""A sweep's file: rows are added as they finish, and put in order at the end."""

import io
import shutil
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, compress
from pathlib import Path
from typing import IO, Any

import filelock

from itercast.sweeps.earlier_rows import MISSING, EarlierRows, digest_of
from itercast.sweeps.grid import Grid
from itercast.sweeps.points import Row
from itercast.sweeps.row_format import RowFormat
from itercast_schemas.errors import ConfigError
from itercast_schemas.file_kinds import START_BYTES, FileKind
from itercast_schemas.files import check_kind, reason_of, write_atomically, writing


class Store:
    """It holds 8 bytes for each point: where its row is. Without a path, rows stay in memory."""

    def __init__(self, path: Path | None, form: RowFormat, grid: Grid) -> None:
        self._path, self._form, self._grid = path, form, grid
        self._offsets = array("q", [MISSING]) * grid.size
        self._memory = io.BytesIO()
        self._digest = ""
        self.earlier: EarlierRows | None = None

    @property
    def resumed(self) -> int:
        return self.earlier.valid.count(1) if self.earlier else 0

    def is_resumed(self, number: int) -> bool:
        return bool(self.earlier and self.earlier.valid[number])

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Keeps other sweeps off the file, and reads what it holds."""
        with ExitStack() as held:
            if self._path is not None:
                with writing(self._path):
                    held.enter_context(_locked(self._path))
                    if self._path.exists():
                        copy = held.enter_context(tempfile.TemporaryFile(dir=self._path.parent))
                        self._read_earlier(self._path, copy)
            yield

    def fill(self, rows: Iterator[Row], tell: Callable[[int], None]) -> list[str]:
        """Returns warnings. Earlier results stay in place until there is a new one."""
        first, warnings = self._until_a_result(rows), list[str]()
        earlier, resumed = self.earlier, self.resumed
        if earlier and resumed:
            kept = compress(range(self._grid.size), earlier.valid)
            self._rewrite((number, self._form.encode(earlier.row(number))) for number in kept)
        with self._opened("r+b" if resumed else "wb") as file:
            file.write(b"" if resumed else self._form.header)
            file.seek(0, io.SEEK_END)
            for count, row in enumerate(chain(first, rows), start=resumed + 1):
                number = self._grid.number_of(row)
                if row.get("error") and earlier and earlier.has_result(number) and not warnings:
                    warnings.append(f"A point that had a result now fails. {earlier.keep()}")
                self._offsets[number] = file.tell()
                file.write(self._form.encode(row))
                file.flush()
                tell(count)
        return warnings

    def finish(self, rank: Callable[[Row], Any] | None) -> None:
        """Leave one row for each point: in the grid's order, or else by `rank`."""
        if rank:
            keys = [rank(self._form.decode(line)) for line in self._lines()]
            order = sorted(range(len(keys)), key=keys.__getitem__)
            self._offsets = array("q", map(self._offsets.__getitem__, order))
        self._rewrite(enumerate(self._lines()))
        self._digest = self._digest_now()

    def rows(self) -> Iterator[Row]:
        if self._digest_now() != self._digest:
            raise ConfigError(f"{self._path}: has changed since the sweep.")
        return map(self._form.decode, self._lines())

    def _read_earlier(self, path: Path, copy: IO[bytes]) -> None:
        with path.open("rb") as file:
            if not self._form.is_torn_start(file.readline(START_BYTES)):
                check_kind(path, FileKind.SWEEP)
            file.seek(0)
            shutil.copyfileobj(file, copy)
        self.earlier = EarlierRows(path, copy, self._form, self._grid)

    def _until_a_result(self, rows: Iterator[Row]) -> list[Row]:
        first: list[Row] = []
        if self.earlier and self.earlier.has_results and not self.resumed:
            for row in rows:
                first.append(row)
                if not row.get("error"):
                    return first
            raise ConfigError(
                f"every point failed, so {self._path} keeps its rows. The first failed with: "
                f"{first[0]['error']}"
            )
        return first

    def _rewrite(self, lines: Iterable[tuple[int, bytes]]) -> None:
        """`lines` come with their places in `_offsets`."""
        if self._path is None:
            return
        with write_atomically(self._path) as file:
            file.write(self._form.header)
            for place, line in lines:
                self._offsets[place] = file.tell()
                file.write(line)

    def _lines(self) -> Iterator[bytes]:
        with self._opened("rb") as file:
            for offset in self._offsets:
                file.seek(offset)
                yield file.readline()

    def _digest_now(self) -> str:
        with self._opened("rb") as file:
            return digest_of(file)

    @contextmanager
    def _opened(self, mode: str) -> Iterator[IO[bytes]]:
        if self._path is None:
            yield self._memory
            return
        try:
            with self._path.open(mode) as file:
                yield file
        except OSError as cause:
            raise ConfigError(f"{self._path}: {reason_of(cause)}.") from cause


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The operating system frees the lock of a sweep that is killed outright."""
    target = path.resolve()
    lock_path = target.with_name(f".{target.name}.lock")
    try:
        with filelock.FileLock(lock_path, blocking=False):
            try:
                yield
            finally:
                # While it is held, since filelock does not count a lock on a deleted file.
                with suppress(OSError):
                    lock_path.unlink()
    except filelock.Timeout:
        raise ConfigError(
            f"{path}: another sweep is writing it. Wait for that one, or choose another file."
        ) from None
