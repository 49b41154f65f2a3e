"""Released module paths that now lead elsewhere. An old name imports the new module itself, on first use."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "privtune.data.download": "privtune.data.files.download",
    "privtune.data.embeddings": "privtune.data.files.embeddings",
    "privtune.data.numbers": "privtune.data.files.numbers",
    "privtune.data.text_files": "privtune.data.files.text",
    "privtune.data.user_tables": "privtune.data.files.tables",
    "privtune.lab.cluster": "privtune.lab.engine.cluster",
    "privtune.lab.estimate": "privtune.lab.engine.estimate",
    "privtune.lab.experiments": "privtune.lab.engine.experiments",
    "privtune.lab.locks": "privtune.lab.engine.locks",
    "privtune.lab.options": "privtune.lab.engine.options",
    "privtune.lab.provenance": "privtune.lab.engine.provenance",
    "privtune.lab.records": "privtune.lab.engine.records",
    "privtune.lab.remote": "privtune.lab.engine.remote",
    "privtune.lab.runner": "privtune.lab.engine.runner",
    "privtune.lab.units": "privtune.lab.engine.units",
    "privtune.lab.verify": "privtune.lab.engine.verify",
    "privtune.lab.workers": "privtune.lab.engine.workers",
}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


sys.meta_path.append(_Aliases())
