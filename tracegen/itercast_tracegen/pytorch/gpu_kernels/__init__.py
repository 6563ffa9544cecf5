"""Makes a step on the CPU run the kernels that it would run on a GPU."""
