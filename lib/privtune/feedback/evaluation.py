"""Compute a model's outputs for many candidates, redoing only the steps that a candidate can change."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from privtune.errors import InputError
from privtune.feedback.batch_statistics import use_batch_statistics
from privtune.feedback.cache import ActivationCache
from privtune.feedback.keys import KeyParameters
from privtune.feedback.program import DEPTHS, Program, State, tensors
from privtune.rows import Rows, batches

_PROBE_ROWS = 8
_LIVE_ACTIVATIONS = 4  # about how many of its largest activation a forward pass holds at once
_CPU_CHUNK = 2**24  # bytes; larger chunks fall out of the processor's cache and run slower


class Evaluator:
    """Half of `memory` holds activations between calls, a quarter a chunk of rows, and a quarter the outputs."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, keys: KeyParameters, rows: Rows, device: torch.device, batch_stats: int | None, memory: int):
        self._keys, self._rows, self._device, self._batch_stats = keys, rows, device, batch_stats
        with suppress(torch.OutOfMemoryError):  # then each chunk is sent when it is needed
            self._rows = rows.to(device)
        self.cache = ActivationCache(memory // 2)
        self._loaded = keys.vector().cpu()  # the key parameters behind the cached activations
        probe = self._inputs(slice(_PROBE_ROWS))
        activation_bytes, output_bytes = self._prepare(probe, batch_stats is not None)

        self._cuts = self._start_of.unique().tolist()
        parameters = keys.parameters(self._model)
        self._slices = {id(p): part for p, part in zip(parameters, keys.layers.values(), strict=True)}
        self._linear = self._program.closing_linear()

        chunk_bytes = min(memory // 4, _CPU_CHUNK) if device.type == "cpu" else memory // 4
        chunk_rows = max(1, chunk_bytes * len(probe) // (_LIVE_ACTIVATIONS * activation_bytes))
        self._chunks = batches(len(rows), batch_stats or chunk_rows)
        # Outputs exist twice while their chunks are joined.
        self._group = max(1, memory // 4 * len(probe) // (2 * output_bytes * len(rows)))

    def outputs(self, candidates: Tensor) -> Iterator[Tensor]:
        """The outputs [some candidates, rows, ...] for `candidates` [n, d], in order."""
        done, count = 0, len(candidates)
        while done < count:
            try:
                outputs = self._outputs(candidates if count <= self._group else candidates[done : done + self._group])
            except torch.OutOfMemoryError:
                self._shrink(count)
                candidates, done, count = candidates[done:], 0, count - done
                continue
            done += len(outputs)
            yield outputs

    @torch.no_grad()
    def _outputs(self, group: Tensor) -> Tensor:
        start, group = self._plan(group), group.to(self._device)
        parts = [self._finish(self._state(start, c, group[0]), start, group) for c in range(len(self._chunks))]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _shrink(self, candidates: int) -> None:
        """Halve the cache, the candidates in hand and the chunk. Rows that share batch statistics stay together."""
        rows = self._chunks[0].stop
        if not self.cache.used and min(self._group, candidates) == 1 and (self._batch_stats or rows == 1):
            raise InputError(
                f"One candidate on {rows} row(s) does not fit in the memory of {self._device}. Free some, "
                f"{'lower batch_stats, ' if self._batch_stats else ''}or pass device='cpu'."
            ) from None
        self.cache = ActivationCache(self.cache.used // 2)
        self._group = max(1, min(self._group, candidates) // 2)
        self._chunks = batches(len(self._rows), self._batch_stats or max(1, rows // 2))

    def _prepare(self, probe: Tensor, batch_stats: bool) -> tuple[int, int]:
        """Find the finest program that reproduces the model, and measure its largest activation and its output."""
        # A trace can freeze a parameter's value without a sign, so it is checked away from the starting values.
        noise = torch.randn(len(self._keys), generator=torch.Generator().manual_seed(0))
        moved = self._loaded + 0.01 * noise.to(self._loaded) * (1 + self._loaded.abs())
        self._channels_last = probe.ndim == 4
        try:
            expected, largest = self._plain_pass(probe, moved, batch_stats)
        except RuntimeError:
            self._channels_last = False  # some models call .view, which needs the default layout
            expected, largest = self._plain_pass(probe, moved, batch_stats)
        for depth in DEPTHS:
            self._copy_model(batch_stats)
            try:
                found = self._trace(depth, probe, moved)
                if depth == 0 or torch.allclose(found, expected, rtol=1e-5, atol=1e-7):
                    break
            except Exception:
                if depth == 0:
                    raise
        if depth != DEPTHS[0]:  # code that tracing did not see may write in place for some inputs only
            self._program.overwriting = set(range(self._program.end))
        return largest, expected.nbytes

    def _trace(self, depth: float, probe: Tensor, moved: Tensor) -> Tensor:
        """Trace the working copy, find the step at which each key value is first used, and run the probe.

        Each value of `moved` is loaded only at that step, so a use that the trace missed gives a wrong output.
        """
        self._program = Program(self._model, depth)
        uses, parameters = self._program.first_uses(), self._keys.parameters(self._model)
        starts = [uses.get(id(parameter), self._program.end) if depth else 0 for parameter in parameters]
        self._start_of = torch.tensor(starts).repeat_interleave(torch.tensor([p.numel() for p in parameters]))

        def load(position: int) -> None:
            if position in starts:
                self._flat.copy_(torch.where(self._start_of <= position, moved, self._loaded))

        return main_output(self._program.rehearse(self._laid_out(probe), load))

    def _plain_pass(self, probe: Tensor, theta: Tensor, batch_stats: bool) -> tuple[Tensor, int]:
        self._copy_model(batch_stats)
        self._flat.copy_(theta)
        sizes = [probe.nbytes]
        for module in self._model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(lambda _, __, out: sizes.append(sum(t.nbytes for t in tensors(out))))
        output = main_output(self._model(self._laid_out(probe).clone()))
        if output.shape[:1] != probe.shape[:1]:
            raise InputError(
                f"For {len(probe)} rows the model gave shape {list(output.shape)}. It must give one output a row."
            )
        return output, max(*sizes, output.nbytes)

    def _copy_model(self, batch_stats: bool) -> None:
        """Take a new working copy whose key parameters are views of one vector, so a candidate loads in one step."""
        self._model = copy.deepcopy(self._keys.model).to(self._device)
        if batch_stats:
            use_batch_statistics(self._model)
        if self._channels_last:
            self._model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._flat = self._keys.vector(self._model)
        for parameter, part in zip(self._keys.parameters(self._model), self._keys.layers.values(), strict=True):
            parameter.data = self._flat[part].view(parameter.shape)

    def _inputs(self, part: slice) -> Tensor:
        return self._rows.inputs(part).to(self._device)

    def _laid_out(self, inputs: Tensor) -> Tensor:
        return inputs.contiguous(memory_format=torch.channels_last if self._channels_last else torch.contiguous_format)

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
        if self._linear and start == self._program.end - 1 and state[self._linear[1]].ndim == 2:
            return self._linear_outputs(self._linear[0], state[self._linear[1]], group)
        outputs = []
        for theta in group:
            self._flat.copy_(theta)
            outputs.append(main_output(self._program.finish(state, start)).clone())
        return torch.stack(outputs)

    def _linear_outputs(self, layer: nn.Linear, features: Tensor, group: Tensor) -> Tensor:
        """Every candidate's last layer in one matrix product."""
        count, width = group.shape[0], layer.out_features

        def stacked(parameter: Tensor) -> Tensor:
            part = self._slices.get(id(parameter))
            values = parameter.flatten().expand(count, -1) if part is None else group[:, part]
            return values.reshape(count * width, -1)

        outputs = functional.linear(stacked(layer.weight), features)
        if layer.bias is not None:
            outputs += stacked(layer.bias)
        return outputs.view(count, width, -1).transpose(1, 2)


def main_output(output: Any) -> Tensor:
    """The tensor to score: the output itself, its "logits" entry, or the first of several."""
    if isinstance(output, dict) and "logits" in output:
        output = output["logits"]
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__}. Wrap it in a module that returns a tensor, "
            "a tuple that starts with one, or a dict with 'logits'."
        )
    return output
