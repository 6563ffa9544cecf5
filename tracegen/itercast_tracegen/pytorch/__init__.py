"""Traces a PyTorch training step with real autograd, and with neither a GPU nor weights."""

from itercast_tracegen.pytorch.export import trace_factory, trace_module, trace_shards
from itercast_tracegen.pytorch.hugging_face.export import trace_hugging_face
from itercast_tracegen.pytorch.model.import_path import load_factory

__all__ = ["load_factory", "trace_factory", "trace_hugging_face", "trace_module", "trace_shards"]
