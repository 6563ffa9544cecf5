"""The FLOPs and bytes of torch's operators. `operators.cost_of` is the way in."""
