"""PyTorch profiler (Kineto) traces. `reader.read_profiler_trace` is the way in."""
