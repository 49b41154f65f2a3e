from importlib import import_module

import pytest

from privtune.moved import MOVED


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_a_released_path_imports_the_module_itself(old, new):
    module = import_module(old)
    assert module is import_module(new)
    assert module.__spec__.name == new
    package, _, name = old.rpartition(".")
    assert getattr(import_module(package), name) is module
