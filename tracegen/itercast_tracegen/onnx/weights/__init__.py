"""Recovers the model's parameters from the tensors that the file stores."""
