"""Compute a model's outputs for many candidates, redoing only the steps that a candidate can change."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from privtune.devices import autocast_type, is_out_of_memory
from privtune.errors import InputError
from privtune.feedback.batch_statistics import use_batch_statistics, warn_if_sorted
from privtune.feedback.cache import ActivationCache
from privtune.feedback.joined_batches import can_join, joined, normalise_apart
from privtune.feedback.keys import KeyParameters
from privtune.feedback.last_layer import StackedLinear
from privtune.feedback.probabilities import gives_probabilities
from privtune.feedback.program import Program, State
from privtune.feedback.replay import Replay
from privtune.inputs import Batch, call, explained, length, main_output, mapped, on_device, tensors
from privtune.rows import Rows, batches

_PROBE_ROWS = 8
_LIVE_ACTIVATIONS = 4  # about how many of its largest activation a forward pass holds at once
_CPU_CHUNK = 2**24  # bytes; larger chunks fall out of the processor's cache and run slower
_ALL_ROWS = -1  # the chunk under which the inputs of a last linear layer are cached, joined


class Evaluator:
    """Half of `memory` holds activations between calls, a quarter a chunk of rows, and a quarter the outputs.

    With `join`, a chunk holds several batches of `batch_stats` if the model allows it.
    `probabilities` says whether the model ends in a sigmoid or a softmax.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        keys: KeyParameters,
        rows: Rows,
        device: torch.device,
        batch_stats: int | None,
        memory: int,
        join: bool = False,
    ) -> None:
        self._keys, self._rows, self._device, self._batch_stats = keys, rows, device, batch_stats
        self._arguments = keys, rows, device, batch_stats, memory, join
        self._joining, self._precision = False, autocast_type(device)
        with suppress(torch.OutOfMemoryError):  # then each chunk is sent when it is needed
            self._rows = rows.to(device)
        self.cache = ActivationCache(memory // 2)
        self._loaded = keys.vector().cpu()  # the key parameters behind the cached activations
        probe = self._inputs(slice(_PROBE_ROWS))
        activation_bytes, output = self._prepare(probe, join)
        if batch_stats:
            warn_if_sorted(rows.y, batch_stats)

        self._cuts = self._start_of.unique().tolist()
        parameters = keys.parameters(self._model)
        slices = {id(p): part for p, part in zip(parameters, keys.layers.values(), strict=True)}
        closing = self._program.closing_linear()
        self._linear = StackedLinear(closing[0], slices) if closing else None
        self._features: Any = closing[1] if closing else None  # where a state holds that layer's inputs
        for_original = on_device(mapped(Tensor.contiguous, probe), keys.parameters()[0].device)
        self.probabilities = not self._linear and gives_probabilities(keys.model, for_original, output)

        chunk_bytes = min(memory // 4, _CPU_CHUNK) if device.type == "cpu" else memory // 4
        chunk_rows = max(1, chunk_bytes * length(probe) // (_LIVE_ACTIVATIONS * activation_bytes))
        self._cut_chunks(chunk_rows)
        # Outputs exist twice while their chunks are joined.
        self._group = max(1, memory // 4 * length(probe) // (2 * output.nbytes * len(rows)))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A copy is built afresh, since copied parameters would no longer be views of one vector."""
        return Evaluator, self._arguments

    def outputs(self, candidates: Tensor) -> Iterator[Tensor]:
        """The outputs [some candidates, rows, ...] for `candidates` [n, d], in order."""
        done, count = 0, candidates.shape[0]
        if (precision := autocast_type(self._device)) != self._precision:
            self._precision, self.cache = precision, ActivationCache(self.cache.capacity)
        while done < count:
            try:
                outputs = self._outputs(candidates if count <= self._group else candidates[done : done + self._group])
            except Exception as error:
                if not is_out_of_memory(error):
                    with explained(self._inputs(slice(_PROBE_ROWS))):
                        raise
                self._shrink(count)
                candidates, done, count = candidates[done:], 0, count - done
                continue
            done += outputs.shape[0]
            yield outputs

    def check_model(self) -> None:
        """Refuse to go on if the parameters that are not keys are no longer those that were scored."""
        scored = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        for name, now in (dict(self._keys.model.named_parameters()) | dict(self._keys.model.named_buffers())).items():
            if name in scored and name not in self._keys.layers:
                then = scored[name].to(now)
                if then.shape != now.shape or not ((then == now) | then.isnan()).all():
                    raise InputError(
                        f"{name} of keys.model has changed since the holder was built, so its scores are of another "
                        "model. Build new key parameters and a new holder."
                    )

    def _outputs(self, group: Tensor) -> Tensor:
        start, group = self._plan(group), group.to(self._device)
        if self._linear and (stored := self.cache.get(start, _ALL_ROWS)):
            return self._linear(group, stored["columns"])
        with torch.no_grad():
            parts = [self._finish(self._state(start, c, group[0]), start, group) for c in range(len(self._chunks))]
        self._join(start)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _join(self, start: int) -> None:
        """Cache a last linear layer's inputs as one matrix, since a large model's chunks have few rows."""
        parts = [self._linear_inputs(self.cache.get(start, c) or {}, start) for c in range(len(self._chunks))]
        features = [part for part in parts if part is not None]
        if self._linear and len(features) == len(parts):
            self.cache.put(start, _ALL_ROWS, {"columns": self._linear.columns(features)}, evict=False)

    def _linear_inputs(self, state: State, start: int) -> Tensor | None:
        features = state.get(self._features) if start == self._program.end - 1 else None
        return features if features is not None and features.ndim == 2 else None

    def _shrink(self, candidates: int) -> None:
        """Halve the cache, the candidates in hand and the chunk. Rows that share batch statistics stay together."""
        rows = self._chunks[0].stop
        smallest = rows <= (self._batch_stats + 1 if self._batch_stats else 1)
        if not self.cache.used and min(self._group, candidates) == 1 and smallest:
            raise InputError(
                f"One candidate on {rows} row(s) does not fit in the memory of {self._device}. Free some, "
                f"{'lower batch_stats, ' if self._batch_stats else ''}or pass device='cpu'."
            ) from None
        self.cache = ActivationCache(self.cache.used // 2)
        self._group = max(1, min(self._group, candidates) // 2)
        self._cut_chunks(max(1, rows // 2))

    def _cut_chunks(self, most: int) -> None:
        rows, size = len(self._rows), self._batch_stats
        self._chunks = joined(rows, size, most) if size and self._joining else batches(rows, size or most)

    def _prepare(self, probe: Batch, join: bool) -> tuple[int, Tensor]:
        """Find the finest program that reproduces the model. Return its largest activation's bytes, and its output."""
        # A program can freeze a parameter's value without a sign, so it is checked away from the starting values.
        noise = torch.randn(len(self._keys), generator=torch.Generator().manual_seed(0))
        moved = self._loaded + 0.01 * noise.to(self._loaded) * (1 + self._loaded.abs())
        self._channels_last = any(tensor.ndim == 4 for tensor in tensors(probe))
        with explained(probe):
            try:
                expected, largest = self._plain_pass(probe, moved)
            except RuntimeError:
                self._channels_last = False  # some models call .view, which needs the default layout
                expected, largest = self._plain_pass(probe, moved)
        self._rows.check_classes(expected)
        with suppress(Exception):  # a model may refuse so few rows
            self._joining = join and self._batch_stats is not None and can_join(self._model, self._laid_out(probe))
        if self._joining:
            expected, largest = self._plain_pass(probe, moved)
        builders: list[Callable[[Batch], Program | Replay]] = [self._traced] if isinstance(probe, Tensor) else []
        for build in [*builders, self._replayed]:
            self._copy_model()
            with suppress(Exception):
                found = self._rehearse(build(probe), probe, moved)
                if torch.allclose(found, expected, rtol=1e-5, atol=1e-7, equal_nan=True):
                    return largest, expected
        warnings.warn(
            "Every query will take a whole pass through the model, because a pass that reuses its early layers did "
            "not match a plain one. That happens with TorchScript, with modules that are random in eval mode, and "
            "with modules that pass results by attributes. To tune only the last layers, give those as the model "
            "and their inputs as the data.",
            stacklevel=2,
        )
        self._copy_model()
        self._program: Program | Replay = Replay(self._model, [], probe)
        self._start_of = torch.zeros(len(self._keys), dtype=torch.long)
        return largest, expected

    def _traced(self, probe: Batch) -> Program:
        program = Program(self._model)
        if program.hides(self._keys.parameters(self._model)):
            raise NotImplementedError("a replay reuses more")
        return program

    def _replayed(self, probe: Batch) -> Replay:
        return Replay(self._model, self._keys.parameters(self._model), self._laid_out(probe))

    def _rehearse(self, program: Program | Replay, probe: Batch, moved: Tensor) -> Tensor:
        """Take `program`, find the step at which each key value is first used, and run the probe.

        Each value of `moved` is loaded only at that step, so a use that the program missed gives a wrong output.
        """
        self._program = program
        uses, parameters = program.first_uses(), self._keys.parameters(self._model)
        starts = [uses.get(id(parameter), program.end) for parameter in parameters]
        self._start_of = torch.tensor(starts).repeat_interleave(torch.tensor([p.numel() for p in parameters]))

        def load(position: int) -> None:
            if position in starts:
                self._flat.copy_(torch.where(self._start_of <= position, moved, self._loaded))

        return main_output(program.rehearse(self._laid_out(probe), load))

    def _plain_pass(self, probe: Batch, theta: Tensor) -> tuple[Tensor, int]:
        self._copy_model()
        self._flat.copy_(theta)
        sizes = [tensor.nbytes for tensor in tensors(probe)]
        for module in self._model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(lambda _, __, out: sizes.append(sum(t.nbytes for t in tensors(out))))
        output = main_output(call(self._model, mapped(torch.clone, self._laid_out(probe))))
        if output.shape[:1] != (length(probe),):
            raise InputError(
                f"For {length(probe)} rows the model gave shape {list(output.shape)}. It must give one output a row."
            )
        return output, max(*sizes, output.nbytes)

    def _copy_model(self) -> None:
        """Take a new working copy whose key parameters are views of one vector, so a candidate loads in one step."""
        self._model = copy.deepcopy(self._keys.model).to(self._device)
        if self._batch_stats:
            use_batch_statistics(self._model)
            if self._joining:
                normalise_apart(self._model, self._batch_stats)
        if getattr(getattr(self._model, "config", None), "use_cache", False):
            self._model.config.use_cache = False  # type: ignore[union-attr]  # a language model's, for generating
        if self._channels_last:
            self._model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._flat = self._keys.vector(self._model)
        for parameter, part in zip(self._keys.parameters(self._model), self._keys.layers.values(), strict=True):
            parameter.data = self._flat[part].view(parameter.shape)
            parameter.requires_grad_(False)  # or autocast would keep its first value for every candidate

    def _inputs(self, part: slice) -> Batch:
        return on_device(self._rows.inputs(part), self._device)

    def _laid_out(self, inputs: Batch) -> Any:
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        return mapped(lambda t: t.contiguous(memory_format=layout) if t.ndim == 4 else t.contiguous(), inputs)

    def _plan(self, group: Tensor) -> int:
        """Drop the cached activations that `group` outdates, and return the position from which its members differ."""
        if len(self._cuts) == 1:
            return self._cuts[0]
        changed = self._earliest(group[0] != self._loaded)
        self.cache.forget_after(changed)
        self._loaded = group[0].clone()
        return self._earliest((group != group[0]).any(dim=0)) if len(group) > 1 else changed

    def _earliest(self, marked: Tensor) -> int:
        return int(torch.where(marked, self._start_of, self._cuts[-1]).min())

    def _state(self, target: int, chunk: int, theta: Tensor) -> State:
        """The chunk's state at `target`, advanced from the latest one that is cached."""
        position, state = 0, None
        for cut in reversed(self._cuts):
            if cut <= target and (state := self.cache.get(cut, chunk)) is not None:
                if cut == target:
                    return state
                position = cut
                break
        ahead = [cut for cut in self._cuts if cut <= target and (state is None or cut > position)]
        if state is None:
            state = self._program.enter(self._laid_out(self._inputs(self._chunks[chunk])))
        self._flat.copy_(theta)
        for cut in ahead:
            state, position = self._program.advance(state, position, cut), cut
            self.cache.put(cut, chunk, state, evict=cut == target)
        return state

    def _finish(self, state: State, start: int, group: Tensor) -> Tensor:
        if self._linear and (features := self._linear_inputs(state, start)) is not None:
            return self._linear(group, self._linear.columns([features]))
        outputs = []
        for theta in group:
            self._flat.copy_(theta)
            outputs.append(main_output(self._program.finish(state, start)).clone())
        return torch.stack(outputs)
