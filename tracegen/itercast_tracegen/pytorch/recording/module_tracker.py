"""Tells which module and phase the running operator belongs to.

Autograd numbers its nodes as the forward pass creates them. Noting which module was running for
each range of numbers gives the module of every node in the backward pass.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from itercast_schemas.nodes import Phase
from itercast_tracegen.pytorch import internals


class ModuleTracker:
    def __init__(self, root: nn.Module) -> None:
        self.in_backward = False
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._owners = {id(p): name.rpartition(".")[0] for name, p in root.named_parameters()}
        self._stack: list[str] = []
        self._range_ends = [internals.next_sequence_number()]
        self._range_layers = [""]
        self._callers: dict[str, str] = {}
        self._recomputing_in: str | None = None

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def locate(self, *, is_forward_kernel: bool = False) -> tuple[str, Phase]:
        """The layer and phase of the operator that is being dispatched."""
        if not self.in_backward:
            layer, phase = self._stack[-1] if self._stack else "", Phase.FORWARD
        elif self._stack:
            layer, phase = self._stack[-1], Phase.RECOMPUTE
        elif is_forward_kernel or (torch.is_grad_enabled() and internals.running_autograd_node()):
            # A checkpointed function is running again, between the modules that it calls.
            caller = self._recomputing_in
            layer, phase = self._node_layer() if caller is None else caller, Phase.RECOMPUTE
        else:
            self._recomputing_in = None
            return self._node_layer(), Phase.BACKWARD
        self._claim_new_nodes(layer)
        return layer, phase

    def autograd_number(self) -> int | None:
        """The number of the newest autograd node, or in the backward pass of the running one."""
        if not self.in_backward:
            return internals.next_sequence_number() - 1
        node = internals.running_autograd_node()
        return None if node is None else node[0]

    def _enter(self, module: nn.Module, _inputs: Any) -> None:
        path = self._paths.get(id(module))
        if path is not None:
            caller, phase = self.locate(is_forward_kernel=True)
            if phase is Phase.FORWARD:
                self._callers[path] = caller
            self._stack.append(path)

    def _leave(self, module: nn.Module, _inputs: Any, _output: Any) -> None:
        if id(module) in self._paths and self._stack:
            path = self._stack.pop()
            self._claim_new_nodes(path)
            if self.in_backward:
                self._recomputing_in = self._callers.get(path)

    def _claim_new_nodes(self, layer: str) -> None:
        end = internals.next_sequence_number()
        if end > self._range_ends[-1]:
            self._range_ends.append(end)
            self._range_layers.append(layer)

    def _node_layer(self) -> str:
        node = internals.running_autograd_node()
        if node is None:
            return ""
        number, leaf = node
        if id(leaf) in self._owners:
            return self._owners[id(leaf)]
        position = bisect_right(self._range_ends, number)
        return self._range_layers[position] if position < len(self._range_layers) else ""
