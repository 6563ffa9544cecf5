"""Derives a training iteration from an ONNX forward graph, without torch."""

from itercast_tracegen.onnx.export import trace_onnx
from itercast_tracegen.onnx.model_file import external_files

__all__ = ["external_files", "trace_onnx"]
