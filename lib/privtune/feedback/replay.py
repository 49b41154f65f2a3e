"""A forward pass that cannot be traced, paused and resumed all the same.

The model's own code runs from its start each time. But a module that finished before the pause is not run again:
its stored result is handed back.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from privtune.feedback.program import State, is_plain_linear
from privtune.inputs import Batch, call, main_output, mapped, tensors

Result = tuple[nn.Module, Any]


class Replay:
    """Does for `model` what a `Program` does. It changes the model, so give it a copy.

    Position 0 is the start, and each later one is just before the first use of some of `parameters` on `probe`.
    Without `parameters`, every pass is a whole one.
    """

    def __init__(self, model: nn.Module, parameters: Sequence[nn.Parameter], probe: Batch) -> None:
        self._model, self._player = model, _Player([])
        self._positions = dict.fromkeys(map(id, parameters), 0)
        self._head: nn.Linear | None = None
        self.end = 1
        if parameters:
            for module in model.modules():
                if module is not model and not isinstance(module, torch.jit.ScriptModule):
                    module.forward = update_wrapper(partial(self._forward, module, module.forward), module.forward)
            self._survey(probe)

    def enter(self, inputs: Batch) -> State:
        return {"inputs": inputs, "results": []}

    def advance(self, state: State, start: int, stop: int) -> State:
        """The state at `stop`, from an earlier state, which is left as it was."""
        if stop == start:
            return state
        later = [key for key, position in self._positions.items() if position >= stop]
        if stop == self.end - 1 and self._head and (features := self._features(state, self._head, later)) is not None:
            return self.enter(state["inputs"]) | {"features": features}
        recorder = _Recorder(state["results"])
        with suppress(_Pause), _Watch(later, recorder.pause, recorder.note):
            self._run(state, recorder)
        return self.enter(state["inputs"]) | {"results": recorder.kept}

    def finish(self, state: State, start: int) -> Any:
        if self._head and "features" in state:
            return self._head(state["features"])
        return self._run(state, _Player(state["results"]))

    def rehearse(self, inputs: Batch, before_step: Callable[[int], object]) -> Any:
        """Run once from start to end, by turns with other rows, so that what a skipped module leaves behind shows."""
        states = [self.enter(inputs), self.enter(mapped(lambda tensor: tensor[[-1] * len(tensor)], inputs))]
        for position in range(self.end):
            if position:
                states = [self.advance(state, position - 1, position) for state in states]
            before_step(position)
        return [self.finish(state, self.end - 1) for state in (*states, states[0])][-1]

    def first_uses(self) -> dict[int, int]:
        return self._positions

    def closing_linear(self) -> tuple[nn.Linear, str] | None:
        return (self._head, "features") if self._head else None

    def _forward(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._player.play(module, partial(forward, *args, **kwargs))

    def _run(self, state: State, player: "_Player") -> Any:
        self._player = player
        try:
            return call(self._model, mapped(torch.clone, state["inputs"]))
        finally:
            self._player = _Player([])

    def _survey(self, probe: Batch) -> None:
        """Number the parameters by their first use. Those with no module finishing between them share a number."""
        player, finished = _Player([]), dict[int, int]()
        with _Watch(self._positions, lambda key: finished.setdefault(key, player.finished)):
            self._run(self.enter(probe), player)
        moments = sorted(set(finished.values()))
        if not any(moments) and any(isinstance(m, torch.jit.ScriptModule) for m in self._model.modules()):
            raise NotImplementedError("TorchScript does not call its modules through Python")
        self.end = len(moments) + 1
        self._positions = {k: moments.index(finished[k]) + 1 if k in finished else self.end for k in self._positions}
        last = [key for key, position in self._positions.items() if position >= self.end - 1]
        for layer in self._model.modules():
            if is_plain_linear(layer) and set(last) <= set(map(id, layer.parameters())):
                self._head = layer if self._features(self.enter(probe), layer, last) is not None else None

    def _features(self, state: State, layer: nn.Linear, keys: list[int]) -> Tensor | None:
        """The layer's input, if the model's output for these rows is the layer's, and nothing earlier reads `keys`."""
        calls: list[list[Tensor]] = []
        early: list[bool] = []
        with (
            layer.register_forward_pre_hook(lambda _, inputs: calls.append([each.clone() for each in inputs])),
            layer.register_forward_hook(lambda _, __, output: calls[-1].extend([output, output.clone()])),
            _Watch(keys, lambda _: early.append(not calls)),
        ):
            final = main_output(self._run(state, _Player(state["results"])))
        if any(early) or [len(each) for each in calls] != [3]:
            return None
        features, output, as_returned = calls[0]
        return features if final is output and torch.allclose(output, as_returned, 0, 0, equal_nan=True) else None


class _Pause(BaseException):
    """Not an Exception, which the model's code might catch."""


class _Watch(TorchDispatchMode):
    """Tells `used` the id of each of `keys` that an operation is about to read, and `reads` all that it reads."""

    def __init__(self, keys: Iterable[int], used: Callable[[int], object], reads: Callable | None = None) -> None:
        super().__init__()
        self._keys, self._used, self._reads = set(keys), used, reads

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = {id(tensor) for tensor in tensors((args, kwargs))}
        for key in read & self._keys:
            self._used(key)
        if self._reads:
            self._reads(read)
        return function(*args, **kwargs or {})


@dataclass(frozen=True)
class _Unread:
    """Stands for a stored tensor that only skipped modules would read, so that its memory is not kept."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def tensor(self) -> Tensor:
        value = math.nan if self.dtype.is_floating_point else 0
        return torch.full((), value, dtype=self.dtype, device=self.device).expand(self.shape)


class _Player:
    """Hands back copies of stored results, in the order in which they were made, and then lets modules run."""

    def __init__(self, results: list[Result]) -> None:
        self._waiting, self.finished = results[::-1], 0

    def play(self, module: nn.Module, forward: Callable[[], Any]) -> Any:
        if self._is_next(module):
            return tree_map_only(_Unread, _Unread.tensor, mapped(torch.clone, self._waiting.pop()[1]))
        output = forward()
        self.finished += 1
        return output

    def _is_next(self, module: nn.Module) -> bool:
        return bool(self._waiting) and self._waiting[-1][0] is module


@dataclass
class _Made:
    """A result, with the tensors that the model got for it, and the depth of the outermost code that read them."""

    result: Result
    handed: list[weakref.ref[Tensor]]
    read_at: float = math.inf


class _Recorder(_Player):
    """Also stores results. A module's result replaces those of the modules inside it."""

    def __init__(self, results: list[Result]) -> None:
        super().__init__(results)
        self.kept: list[Result] = []
        self._made: list[_Made] = []
        self._depth = 0

    def play(self, module: nn.Module, forward: Callable[[], Any]) -> Any:
        stored, before = self._waiting[-1] if self._is_next(module) else None, len(self._made)
        self._depth += 1
        output = super().play(module, forward)
        stored = stored or (module, mapped(torch.clone, output))
        self._depth -= 1
        del self._made[before:]
        for made in self._made:  # what this module read, it will not read when it is skipped
            made.read_at = math.inf if made.read_at > self._depth else made.read_at
        self._made.append(_Made(stored, [weakref.ref(t) for t in tree_leaves(output) if isinstance(t, Tensor)]))
        return output

    def note(self, read: set[int]) -> None:
        for made in self._made:
            if any(id(handed()) in read for handed in made.handed):
                made.read_at = min(made.read_at, self._depth)

    def pause(self, key: int) -> None:
        """Keep the values that unfinished code has read or still holds. Of the rest, the shapes will do."""
        for made in self._made:
            module, output = made.result
            if made.read_at == math.inf and all(handed() is None for handed in made.handed):
                output = tree_map_only(Tensor, lambda t: _Unread(t.shape, t.dtype, t.device), output)
            self.kept.append((module, output))
        raise _Pause
