"""Fills a folder with all its files or none, and replaces only what an export left there."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from itercast_schemas.errors import ConfigError
from itercast_schemas.files import writing

PREFIX = "trace"
GROUPS = "comm_groups.json"
NETWORK = "network.yml"
SYSTEM = "system.json"
REMOTE_MEMORY = "remote_memory.json"
README = "README.txt"
# As `sha256sum` writes them. They tell an earlier export from a user's work.
_CHECKSUMS = ".itercast.sha256"
_FIXED_NAMES = (GROUPS, NETWORK, SYSTEM, REMOTE_MEMORY, README, _CHECKSUMS)
_OUR_NAMES = re.compile("|".join([*map(re.escape, _FIXED_NAMES), rf"{PREFIX}\.\d+\.et"]))


def check_folder(folder: Path, *inputs: object) -> list[Path]:
    """Fail now, and not after long work. Returns the files of an earlier export."""
    with writing(folder):
        if not folder.is_dir():
            if folder.exists() or folder.is_symlink():
                raise ConfigError(f"{folder}: is not a folder. Name a folder to write.")
            if not folder.parent.is_dir():
                raise ConfigError(f"{folder}: the folder {folder.parent} does not exist.")
            return []
        taken = sorted(path for path in folder.iterdir() if _OUR_NAMES.fullmatch(path.name))
        paths = {Path(each).resolve() for each in inputs if isinstance(each, str | os.PathLike)}
        listing = folder / _CHECKSUMS
        lines = listing.read_text("ascii", "replace").splitlines() if listing.is_file() else []
        checksums = set(lines)
        for path in taken:
            if path.resolve() in paths:
                raise ConfigError(f"{path}: would overwrite an input. Choose another folder.")
            if not path.is_file() or (path.name != _CHECKSUMS and _line(path) not in checksums):
                raise ConfigError(
                    f"{path}: is in the way, and is not as an export left it. "
                    "Move it, or choose another folder."
                )
        return taken


def write_folder(folder: Path, files: Iterable[tuple[str, bytes]]) -> None:
    with writing(folder):
        exists = folder.is_dir()
        # Beside its destination, since only there a move is certain to be a renaming.
        staging = (folder if exists else folder.parent) / f".{os.urandom(8).hex()}.partial"
        staging.mkdir()
        try:
            lines = []
            for name, content in files:
                (staging / name).write_bytes(content)
                lines.append(f"{hashlib.sha256(content).hexdigest()}  {name}\n")
            (staging / _CHECKSUMS).write_text("".join(lines), encoding="ascii")
            if exists:
                _swap(staging, folder)
            else:
                staging.rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _swap(staging: Path, folder: Path) -> None:
    """Moves the old files out and the new ones in, and back again if that fails."""
    moves = [(path, staging / f"old.{path.name}") for path in check_folder(folder)]
    moves += [(path, folder / path.name) for path in staging.iterdir()]
    done = []
    try:
        for source, target in moves:
            done.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(done):
            with suppress(OSError):
                target.rename(source)
        raise


def _line(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}"
