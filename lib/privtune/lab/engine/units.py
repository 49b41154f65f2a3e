"""A unit of work, and the key that decides when its record can be reused."""

import ast
import dis
import hashlib
import inspect
import json
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch

from privtune.errors import InputError
from privtune.lab.handles import DataHandle, Weights

UnitFunction = Callable[..., dict[str, Any]]

# Parameters that are filled in where a unit runs, and are not part of its key: the torch device, and a folder for
# checkpoints and journals that outlives a killed run.
SUPPLIED = ("device", "workspace")

# A released unit whose code was only rearranged keeps the hash under which people's records are stored.
_REARRANGED = {"5b052628": "c9fe512a"}  # cifar.adapt


def grid(**axes: Any) -> list[dict[str, Any]]:
    """Every combination of the axes' values, as arguments for `Lab.run`."""
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


@dataclass(frozen=True)
class Unit:
    """One call of a function."""

    function: UnitFunction
    name: str
    source: str
    arguments: dict[str, Any]

    @property
    def plain_arguments(self) -> dict[str, Any]:
        return {name: _plain(value, name) for name, value in self.arguments.items()}

    @property
    def key(self) -> str:
        return digest(json.dumps(self.plain_arguments, sort_keys=True))[:12]

    @property
    def datasets(self) -> list[DataHandle]:
        return [value for value in self.arguments.values() if isinstance(value, DataHandle)]

    def __str__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.function.__name__}({', '.join(shown)})"


def make_units(function: UnitFunction, calls: list[dict[str, Any]], notebook: str) -> list[Unit]:
    """Units for `function`, filed under its module if it is a shared step and else under `notebook`."""
    owner = function.__module__.rpartition(".")[2] if _in_library(function) else notebook
    source, signature = source_digest(function), inspect.signature(function)
    units = []
    for call in calls:
        bound = signature.bind(**call, **{name: None for name in SUPPLIED if name in signature.parameters})
        bound.apply_defaults()
        arguments = {name: value for name, value in bound.arguments.items() if name not in SUPPLIED}
        units.append(Unit(function, f"{owner}.{function.__name__}", source, arguments))
    return units


def digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:16]


def source_digest(function: Callable[..., Any]) -> str:
    """A hash of the code of `function`, and of the helpers that it calls from its own notebook."""
    functions, parts = [function], []
    for each in functions:
        tree = ast.parse(textwrap.dedent(inspect.getsource(each)))
        defaults = {} if each is function else _named_defaults(each, tree)  # the unit's own are in its key
        functions += [helper for helper in dict.fromkeys(_helpers(each, defaults)) if helper not in functions]
        parts += [_canonical(tree), *(_default(value, name, each) for name, value in defaults.items())]
    found = digest(json.dumps(parts))[:8]
    return _REARRANGED.get(found, found)


def _named_defaults(helper: Callable[..., Any], tree: ast.AST) -> dict[str, Any]:
    """The default values that come from a name, as in `rate=RATE`, so that the code does not show them."""
    written = next(node for node in ast.walk(tree) if isinstance(node, ast.arguments))
    parameters = [each for each in inspect.signature(helper).parameters.values() if each.default is not each.empty]
    return {
        parameter.name: parameter.default
        for parameter, code in zip(parameters, filter(None, written.defaults + written.kw_defaults), strict=True)
        if any(isinstance(node, ast.Name) for node in ast.walk(code))
    }


def _default(value: Any, name: str, helper: Callable[..., Any]) -> Any:
    if inspect.isroutine(value) or (inspect.isclass(value) and value.__module__ != helper.__module__):
        return value.__name__
    return str(value) if isinstance(value, torch.device | torch.dtype) else _plain(value, name)


def _in_library(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith("privtune.")


def _helpers(function: Callable[..., Any], defaults: dict[str, Any]) -> Iterator[Callable[..., Any]]:
    """The notebook's functions that `function` calls. Any other global of the notebook is refused."""
    if _in_library(function):
        return
    used = dict(inspect.getclosurevars(function).nonlocals)
    used |= {name: function.__globals__[name] for name in _globals(function.__code__) if name in function.__globals__}
    for name, value in [*used.items(), *(each for each in defaults.items() if inspect.isfunction(each[1]))]:
        if inspect.isfunction(value) and value.__module__ == function.__module__:
            yield value
        elif not isinstance(value, ModuleType) and not (
            (inspect.isroutine(value) or inspect.isclass(value)) and value.__module__ != function.__module__
        ):
            raise InputError(
                f"{function.__name__} reads '{name}' from outside itself, so its records would not notice a "
                f"change to it. Pass '{name}' as an argument, or define it inside."
            )


def _globals(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant)


def _canonical(node: Any) -> Any:
    """A syntax tree without docstrings, annotations or empty fields, which differ between Python versions."""
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if name not in ("annotation", "returns")}
    return [type(node).__name__, {k: _canonical(v) for k, v in sorted(fields.items()) if v not in (None, [])}]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, DataHandle):
        return {"data": value.name, "stand_in": value.stand_in, **dict(value.options)}
    if isinstance(value, Weights):
        return {"weights": value.digest}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple | range):
        return [_plain(item, name) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item, name) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(
        f"The argument '{name}' is a {type(value).__name__}, which a record cannot hold. Pass numbers, text, "
        "lists, dicts, lab.dataset(...) or another unit's weights, and build the rest inside the unit."
    )
