"""The files beside a model that hold its tensors."""

import onnx
import pytest
from onnx.external_data_helper import set_external_data

from itercast_tracegen.onnx import external_files
from tracegen.onnx.graphs import parse

PRODUCT = "g (float[2, 4] x) => (y) { h = MatMul(x, a) y = MatMul(h, b) }"


@pytest.mark.parametrize("one_file", [True, False])
def test_they_are_the_files_that_onnx_wrote(tmp_path, one_file):
    path = tmp_path / "model.onnx"
    model = parse(PRODUCT, a=(4, 100), b=(100, 4))
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=one_file)
    assert sorted(external_files(path)) == sorted(set(tmp_path.iterdir()) - {path})
    assert len(external_files(path)) == (1 if one_file else 2)


def test_tensors_in_subgraphs_count_even_if_their_file_is_absent(tmp_path):
    model = parse("""g (bool c) => (y) { y = If(c) <
        then_branch = a () => (p) { p = Constant<value = float[1] {1}>() },
        else_branch = b () => (q) { q = Constant<value = float[1] {2}>() }> }""")
    tensor = model.graph.node[0].attribute[0].g.node[0].attribute[0].t
    tensor.raw_data = bytes(4)
    set_external_data(tensor, "weights/then.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert external_files(tmp_path / "model.onnx") == [tmp_path / "weights" / "then.bin"]


def test_other_files_have_none(write, tmp_path):
    (tmp_path / "layers.csv").write_text("name,flops\n")
    whole = write(PRODUCT, a=(4, 100), b=(100, 4))
    for path in (whole, tmp_path / "layers.csv", tmp_path / "absent.onnx", tmp_path):
        assert external_files(path) == []


def test_an_export_does_not_overwrite_them(cli, tmp_path):
    model = parse(PRODUCT, a=(4, 100), b=(100, 4))
    onnx.save(model, tmp_path / "x.onnx", save_as_external_data=True, location="x.onnx.data")
    weights = (tmp_path / "x.onnx.data").read_bytes()
    assert "Choose another file" in cli("export", "x.onnx", "-o", "x.onnx.data").err
    assert (tmp_path / "x.onnx.data").read_bytes() == weights
    assert [cli("export", "x.onnx", "-o", "x.etz").status for _ in range(2)] == [0, 0]
