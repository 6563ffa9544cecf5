"""ASTRA-sim 1's text workloads. The made-up layers are described in `astra_workload`."""

import pytest

import itercast
from sample_files import astra_workload
from shared_data import shared_file
from small_traces import dimension, system

# In a pair, 4 MB take 4 ms on the inner dimension and 8 ms on the outer.
GRID = system(dimension(2), dimension(2, 0.5))
EXCHANGING = {"forward": "ALLGATHER 1000000", "backward": "ALLREDUCE 1000000"}


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "workload.txt").write_bytes(text.encode(encoding))
        return tmp_path / "workload.txt"

    return save


def test_data_parallel_timeline(saved):
    # Gradients are ready at 2 + 3 and at 5 + 2 + 3 ms. The first layer has no input gradient.
    result = itercast.simulate(saved(astra_workload()), system(dimension(2)), fusion="wfbp")
    assert [b.start_s * 1e3 for b in result.buckets] == pytest.approx([5, 10])
    assert result.iteration_s == pytest.approx(0.014)


@pytest.mark.parametrize(
    ("parallelism", "more", "sent_mb"),
    [
        # Two gathers of a 1 MB shard, and one input gradient; two weight gradients.
        ("HYBRID_DATA_MODEL", "", (2 + 1, 8)),
        ("HYBRID_MODEL_DATA", "", (8, 2 + 1)),
        ("HYBRID_CUSTOMIZED", "HYBRID_MODEL_DATA", (8, 2 + 1)),
        # Here the first layer exchanges its input gradient too.
        ("HYBRID_TRANSFORMER model_parallel_NPU_group: 2", "", (2 + 2, 8)),
        ("MODEL", "", (2 * 2 + 1, 2 * 1 + 0.5)),
        ("DATA", "", (8, 4)),
        ("MICRO", "", (8, 4)),
    ],
)
def test_each_parallelism_uses_its_dimensions(saved, parallelism, more, sent_mb):
    result = itercast.simulate(saved(astra_workload(parallelism, **EXCHANGING, more=more)), GRID)
    assert tuple(use.bytes / 1e6 for use in result.dimensions) == sent_mb


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_alike_however_it_was_saved(saved, encoding):
    clean = itercast.load(saved(astra_workload()))
    messy = astra_workload().replace(" ", "\t\t").replace("\n", " \t\r\n") + "\r\n"
    assert itercast.load(saved(messy, encoding)) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n2\n", "\n3\n", "announces 3 layers, and has 2"),
        ("\n2\n", "\n900\n", "900 layers, and has 2"),
        ("ALLREDUCE", "ALLREDUSE", "ALLREDUSE"),
        ("2000000", "-5", "line 3"),
    ],
)
def test_errors_name_the_cause(saved, old, new, message):
    with pytest.raises(itercast.TraceError, match=message):
        itercast.load(saved(astra_workload().replace(old, new)))


def test_the_published_workloads():
    folder = shared_file("astra-sim/v1-workloads")
    resnet = itercast.inspect(folder / "Resnet50_DataParallel.txt")
    assert (resnet.gradient_tensors, resnet.gradient_bytes) == (54, 102_011_648)
    results = [itercast.simulate(path, "themis-2d-sw-sw") for path in folder.iterdir()]
    assert [result.collectives > 0 for result in results] == [True] * 10
