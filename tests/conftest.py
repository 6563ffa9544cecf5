import json
import os
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import yaml

from itercast.cli import main
from itercast_simulator.fusion import FUSION_POLICIES
from itercast_simulator.schedulers import SCHEDULERS
from small_traces import EXAMPLE_SYSTEM, EXAMPLE_TABLE


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("ITERCAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def short_search(monkeypatch):
    """For properties that hold whatever `--fusion auto` finds."""
    monkeypatch.setattr("itercast_simulator.planning.search._BUDGET", 3000)


@pytest.fixture
def example(tmp_path):
    """The worked example of docs/reference/timing-model.md, as arguments of `simulate`."""
    (tmp_path / "layers.csv").write_text(EXAMPLE_TABLE)
    return {"trace": tmp_path / "layers.csv", "system": yaml.safe_load(EXAMPLE_SYSTEM)}


@pytest.fixture
def own_policies():
    """Forgets the policies that a test registers."""
    with patch.dict(FUSION_POLICIES), patch.dict(SCHEDULERS):
        yield


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    # What a command says must not depend on how busy the machine is.
    monkeypatch.setattr("itercast.cli.output._QUIET_S", 3600)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and os.environ.get("ITERCAST_SLOW_TESTS") != "1":
        pytest.skip("slow: set ITERCAST_SLOW_TESTS=1")
