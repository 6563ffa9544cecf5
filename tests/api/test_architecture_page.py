"""The pages that describe the code name only what is in it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("itercast", "schemas", "simulator", "tracegen", "workloads")


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def test_every_path_exists():
    """The paths in a table that is headed "In `folder/`" are relative to that folder."""
    paths = []
    for paragraph in text_of("architecture.md").split("\n\n"):
        folder = ROOT
        if heading := re.match(r"\| In `(.+?)`.*", paragraph):
            folder, paragraph = ROOT / heading[1], paragraph[heading.end() :]
        named = re.findall(r"`([\w.]+/[\w./]*|\w+\.py)[` ]", paragraph)
        paths += [folder / name for name in named]
    assert ROOT / "simulator/itercast_simulator/schedulers/themis.py" in paths
    assert ROOT / "simulator/itercast_simulator/engine" in paths
    assert [path for path in paths if not path.exists()] == []


@pytest.mark.parametrize("page", ["architecture.md", "glossary.md"])
def test_every_class_and_table_exists(page):
    files = (file for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    source = "\n".join(file.read_text(encoding="utf-8") for file in files)
    defined = set(re.findall(r"^(?:class )?([A-Z]\w+)\b", source, re.M))
    named = set(re.findall(r"`([A-Z]\w+)`", text_of(page)))
    assert "NetworkModel" in named
    assert named - defined == set()
