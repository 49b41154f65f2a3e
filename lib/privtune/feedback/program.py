"""A model's forward pass as a list of steps that can be paused, stored and resumed."""

import copy
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any, TypeGuard

from torch import Tensor, fx, nn

from privtune.inputs import tensors

State = dict[Any, Any]  # the values that later steps still need

# How many levels of submodules to look into for the order of the parameters. At 0 the model is one step.
DEPTHS = (math.inf, 2, 1, 0)


class _Proxy(fx.Proxy):
    """Keeps `out += identity` in place. fx would make it a new sum, which costs a residual network 5%."""

    def __iadd__(self, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})


class _Tracer(fx.Tracer):
    def __init__(self, depth: float) -> None:
        super().__init__()
        self.depth = depth

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        too_deep = module_qualified_name.count(".") >= self.depth
        return too_deep or has_hooks(m) or super().is_leaf_module(m, module_qualified_name)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    return type(module) is nn.Linear and not has_hooks(module)


class Program:
    """`model`, traced to `depth`. It shares the model's parameters, so loading those changes what it computes.

    Position i is the moment before step i. Tracing raises whatever the model's code raises on symbolic values.
    """

    def __init__(self, model: nn.Module, depth: float = math.inf) -> None:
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

    def first_uses(self, steps: set[fx.Node] | None = None) -> dict[int, int]:
        """For the id of each parameter that (some) `steps` use, the first step that reads it, in the order of use."""
        uses: dict[int, int] = {}
        for position, step in enumerate(self.steps):
            if step.op in ("call_module", "get_attr") and (steps is None or step in steps):
                target = self._interpreter.fetch_attr(str(step.target))
                for parameter in target.parameters() if isinstance(target, nn.Module) else [target]:
                    uses.setdefault(id(parameter), position)
        return uses

    def hides(self, parameters: list[nn.Parameter]) -> bool:
        """Whether one of `parameters` lies inside a step of many modules, such as torch's own transformer."""
        whole = (self.root.get_submodule(str(step.target)) for step in self.steps if step.op == "call_module")
        inside = {id(p) for module in whole for child in module.children() for p in child.parameters()}
        return any(id(parameter) in inside for parameter in parameters)

    def main_steps(self) -> set[fx.Node]:
        """The steps that lead to the output which is scored, and not only to a second one."""
        found = {self._main_step()}
        for step in reversed(self.steps):
            if step in found:
                found.update(step.all_input_nodes)
        return found

    def closing_linear(self) -> tuple[nn.Linear, fx.Node] | None:
        """The last step's layer and input, if that step is a plain linear layer that gives the output."""
        last = self.steps[-1]
        if last.op == "call_module" and self._main_step() is last and len(last.all_input_nodes) == 1:
            layer = self.root.get_submodule(str(last.target))
            if is_plain_linear(layer):
                return layer, last.all_input_nodes[0]
        return None

    def _main_step(self) -> fx.Node:
        output: Any = self._output.args[0]
        if isinstance(output, dict):
            output = output.get("logits")
        elif isinstance(output, tuple | list):
            output = output[0]
        return output if isinstance(output, fx.Node) else self.steps[-1]


def execution_order(model: nn.Module) -> list[str]:
    """The names of the parameters that lead to the scored output, in order as far as tracing can tell."""
    for depth in DEPTHS:
        scratch = copy.deepcopy(model)  # tracing runs the model's code, which may leave symbols on it
        try:
            program = Program(scratch, depth)
            uses = program.first_uses(program.main_steps())
        except Exception:
            continue
        names = {id(parameter): name for name, parameter in scratch.named_parameters()}
        return [names[each] for each in uses if each in names]
    return []
