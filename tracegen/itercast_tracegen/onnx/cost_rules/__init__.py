"""The forward and backward kernels of ONNX's operators. `operators.kernels_of` is the way in."""
