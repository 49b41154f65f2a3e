"""What a record says about how it was made. None of it is a local path."""

import platform
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch


@cache
def environment(device: torch.device) -> dict[str, Any]:
    packages = {name: version(name) for name in ("torch", "numpy", "scipy", "pandas", "pillow")}
    return {
        "commit": _commit(),
        "packages": {"python": platform.python_version(), **packages},
        "device": f"{device.type}: {torch.cuda.get_device_name(device) if device.type == 'cuda' else processor()}",
    }


def processor() -> str:
    """Its name and instruction set. Virtual machines give one name to generations that round differently."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({torch.backends.cpu.get_cpu_capability()})"


def _commit() -> str:
    """The commit of the library that is running, marked if its files differ from it."""

    def git(*words: str) -> str:
        package = Path(__file__).parents[2]
        return subprocess.run(["git", *words], cwd=package, capture_output=True, text=True, check=True).stdout

    try:
        git("ls-files", "--error-unmatch", "__init__.py")
        return git("rev-parse", "--short=12", "HEAD").strip() + ("+edits" if git("status", "-s", ".") else "")
    except (OSError, subprocess.CalledProcessError):
        return f"release {version('privtune')}"
