"""A model's forward pass as a list of steps that can be paused, stored and resumed."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx, nn

State = dict[fx.Node, Any]  # the values that later steps still need

# How many levels of submodules to look into, in the order tried. At 0 the model is one step, which always works.
DEPTHS = (math.inf, 2, 1, 0)


class _Tracer(fx.Tracer):
    def __init__(self, depth: float) -> None:
        super().__init__()
        self.depth = depth

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        too_deep = module_qualified_name.count(".") >= self.depth
        return too_deep or has_hooks(m) or super().is_leaf_module(m, module_qualified_name)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


class Program:
    """`model`, traced to `depth`. It shares the model's parameters, so loading those changes what it computes.

    Position i is the moment before step i. Tracing raises whatever the model's code raises on symbolic values.
    """

    def __init__(self, model: nn.Module, depth: float) -> None:
        self.root = nn.Sequential(model)  # so that the model is called with its input alone, and can be a leaf
        with warnings.catch_warnings(action="ignore"):
            graph = _Tracer(depth).trace(self.root)
        self._input, *self.steps, self._output = graph.nodes
        self._interpreter = fx.Interpreter(self.root, graph=graph)
        self.end = len(self.steps)
        self.overwriting: set[int] = set()  # positions whose state a later step may change in place

    def enter(self, inputs: Tensor) -> State:
        return {self._input: inputs}

    def advance(self, state: State, start: int, stop: int) -> State:
        """The state at `stop`, from the state at `start`, which is left as it was."""
        if start in self.overwriting:  # one deep copy keeps views of the same memory together
            state = dict(zip(state, copy.deepcopy(list(state.values())), strict=True))
        self._interpreter.env = values = dict(state)
        for step in self.steps[start:stop]:
            values[step] = self._interpreter.run_node(step)
            for finished in self._interpreter.user_to_last_uses.get(step, ()):
                del values[finished]
        self._interpreter.env = {}
        return values

    def finish(self, state: State, start: int) -> Any:
        return fx.node.map_arg(self._output.args[0], self.advance(state, start, self.end).__getitem__)

    def rehearse(self, inputs: Tensor, before_step: Callable[[int], object]) -> Any:
        """Run once from start to end, and note where an in-place step would spoil a stored state."""
        state, seen = self.enter(inputs.clone()), []
        for position in range(self.end):
            before_step(position)
            seen += [(position, tensor, tensor._version) for tensor in tensors(state)]
            state = self.advance(state, position, position + 1)
        self.overwriting = {position for position, tensor, version in seen if tensor._version != version}
        return self.finish(state, self.end)

    def first_uses(self) -> dict[int, int]:
        """For the id of each parameter that is used, the first step that reads it, in the order of use."""
        uses: dict[int, int] = {}
        for position, step in enumerate(self.steps):
            if step.op in ("call_module", "get_attr"):
                target = self._interpreter.fetch_attr(str(step.target))
                for parameter in target.parameters() if isinstance(target, nn.Module) else [target]:
                    uses.setdefault(id(parameter), position)
        return uses

    def closing_linear(self) -> tuple[nn.Linear, fx.Node] | None:
        """The last step's layer and input, if that step is a plain linear layer that gives the output."""
        last = self.steps[-1]
        if last.op == "call_module" and self._output.args[0] is last and len(last.all_input_nodes) == 1:
            layer = self.root.get_submodule(str(last.target))
            if type(layer) is nn.Linear and not has_hooks(layer):
                return layer, last.all_input_nodes[0]
        return None


def tensors(value: Any) -> Iterator[Tensor]:
    """Every tensor in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def execution_order(model: nn.Module) -> list[str]:
    """The names of the parameters that a forward pass uses, in order as far as tracing can tell."""
    for depth in DEPTHS:
        scratch = copy.deepcopy(model)  # tracing runs the model's code, which may leave symbols on it
        try:
            uses = Program(scratch, depth).first_uses()
        except Exception:
            continue
        names = {id(parameter): name for name, parameter in scratch.named_parameters()}
        return [names[each] for each in uses if each in names]
    return []
