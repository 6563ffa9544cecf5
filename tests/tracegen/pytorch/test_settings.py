"""torch's global settings, and options in the types that torch's users have at hand."""

import numpy as np
import pytest
import torch
from torch import nn

import itercast
from itercast_tracegen.options import ExportOptions
from tracegen.pytorch.helpers import gradients

X = torch.ones(2, 4)


def factory_file(tmp_path, setting):
    source = f"import torch\n{setting}\n"
    source += "def build():\n    layers = torch.nn.Conv1d(2, 2, 1), torch.nn.Linear(4, 4)\n"
    source += "    return torch.nn.Sequential(*layers), torch.ones(1, 2, 4)\n"
    (tmp_path / "model.py").write_text(source)
    return f"{tmp_path}/model.py:build"


def test_a_default_dtype_set_at_import_holds_for_the_export_only(tmp_path):
    trace = itercast.export(factory_file(tmp_path, "torch.set_default_dtype(torch.bfloat16)"))
    assert {node.gradient.dtype for node in gradients(trace)} == {"bf16"}
    assert torch.get_default_dtype() == torch.float32


def test_numpys_numbers_and_torchs_devices():
    trace = itercast.export(nn.Linear(4, 4), X, batch=np.int64(3), measure=torch.device("cpu"))
    assert (trace.provenance.samples, trace.provenance.measured_on) == (3, "cpu")
    options = ExportOptions(seq_len=np.int32(2), dims={"n": np.int8(2)}, config={"n": np.int64(2)})
    assert {type(n) for n in (options.seq_len, options.dims["n"], options.config["n"])} == {int}
    for wrong in ({"batch": True}, {"batch": 2.0}, {"measure": torch.device("meta")}):
        with pytest.raises(itercast.ConfigError, match=r"whole number|takes cpu"):
            itercast.export(nn.Linear(4, 4), X, **wrong)
