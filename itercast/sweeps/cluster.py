"""Runs points on a Dask cluster, which shares no files with us."""

import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress

import cloudpickle
from distributed import Client, WorkerPlugin

from itercast.sweeps.keys import Point
from itercast.sweeps.points import JOBS, Job, Row, run_kept
from itercast.sweeps.workers import RunPoints, as_finished
from itercast.version import __version__
from itercast_schemas.errors import ConfigError

_CONNECT_S = 15
_WITHOUT_WORKERS_S = 60
_RECOUNT_S = 2


class _JobPlugin(WorkerPlugin):
    """The scheduler hands it to each worker once, also to one that joins later."""

    def __init__(self, job: Job) -> None:
        self.name = f"itercast-{os.urandom(8).hex()}"
        self._pickled = cloudpickle.dumps(job)
        self._version = __version__

    def setup(self, worker: object) -> None:
        if self._version != __version__:
            raise ConfigError(f"it has itercast {__version__}, and we have {self._version}")
        JOBS[self.name] = cloudpickle.loads(self._pickled)

    def teardown(self, worker: object) -> None:
        JOBS.pop(self.name, None)


class _Window:
    """Two points for each of the cluster's threads, as workers come and go."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._threads = 0
        self._counted_s = -float(_RECOUNT_S)
        self._seen_s = time.monotonic()

    def __call__(self) -> int:
        now_s = time.monotonic()
        if now_s - self._counted_s >= _RECOUNT_S:
            self._threads, self._counted_s = sum(self._client.nthreads().values()), now_s
            self._seen_s = now_s if self._threads else self._seen_s
        if now_s - self._seen_s > _WITHOUT_WORKERS_S:
            raise ConfigError(
                f"the cluster has had no worker for {_WITHOUT_WORKERS_S} s. Start one with "
                "`dask worker ADDRESS`, and go on with --resume."
            )
        return 2 * max(1, self._threads)


@contextmanager
def cluster_workers(address: str) -> Iterator[RunPoints]:
    try:
        client = Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as cause:
        raise ConfigError(f"--cluster {address}: no Dask scheduler answers: {cause}.") from cause

    def run_points(job: Job, points: Iterable[Point]) -> Iterator[Row]:
        plugin, executor = _JobPlugin(job), client.get_executor(pure=False)
        try:
            _register(client, plugin, address)
            yield from as_finished(
                lambda point: executor.submit(run_kept, plugin.name, point), points, _Window(client)
            )
        except (OSError, CancelledError) as cause:
            raise ConfigError(
                f"--cluster {address}: the scheduler was lost. Go on with --resume."
            ) from cause
        finally:
            with suppress(Exception):
                client.unregister_worker_plugin(plugin.name)

    with client:
        yield run_points


def _register(client: Client, plugin: _JobPlugin, address: str) -> None:
    try:
        client.register_plugin(plugin)
    except Exception as cause:
        raise ConfigError(
            f"--cluster {address}: a worker cannot take the sweep: {cause}. The scheduler and all "
            "workers need the same itercast as this machine."
        ) from cause
