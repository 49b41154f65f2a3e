#!/usr/bin/env bash
# ./run_all.sh [options]   run the notebooks; --help lists the options
# ./run_all.sh test        ruff, mypy, pytest and nbval
# Uses the active environment if it has this clone installed, and otherwise sets up .venv.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"

# Whether this Python has this clone and everything that it requires.
serves() {
    "$1" - "$root" 2>/dev/null <<'PYTHON'
import sys, tomllib
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from packaging.requirements import Requirement

root = Path(sys.argv[1])
project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
needed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["test"])
installed = version("privtune") and all(r.specifier.contains(version(r.name), True) for r in needed)
sys.exit(not (installed and Path(find_spec("privtune").origin).samefile(root / "lib/privtune/__init__.py")))
PYTHON
}

set_up() {
    (cd "$root" && .venv/bin/python -m pip install --quiet "$@" --editable '.[test]')
}

python="${PYTHON:-python3}"
if ! serves "$python"; then
    if ! serves "$root/.venv/bin/python"; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "Error: privtune needs Python 3.11 or newer. Install it, or name it: PYTHON=python3.11 $0" >&2
            exit 1
        fi
        echo "Setting up .venv. PyTorch is a large download, so this takes a few minutes, once." >&2
        "$root/.venv/bin/python" -m pip --version >/dev/null 2>&1 || "$python" -m venv "$root/.venv"
        if ! set_up --constraint constraints.txt; then
            echo "The tested versions in constraints.txt do not install here. Trying the ranges in pyproject.toml," >&2
            echo "with which numbers may differ a little from the published ones." >&2
            set_up
        fi
    fi
    python="$root/.venv/bin/python"
fi
python="$("$python" -c 'import sys; print(sys.executable)')"

if [ "${1:-}" != test ]; then
    exec "$python" -m privtune run "$@"
fi
if [ $# -gt 1 ]; then
    echo "Error: 'test' takes no options. To choose tests, run: $python -m pytest -k WORD" >&2
    exit 2
fi

cd "$root"
"$python" -m ruff check .
"$python" -m ruff format --check .
# Each test computes on one thread, so the cores share them out.
export OMP_NUM_THREADS=1
side_by_side=(--numprocesses auto --maxprocesses 4)
"$python" -m mypy &
# oneDNN has other code for each instruction set, and a newer processor would never run that of AVX2.
ONEDNN_MAX_CPU_ISA=AVX2 "$python" -m pytest tests/test_convolutions.py
wait $!
"$python" -m pytest "${side_by_side[@]}" --dist worksteal

# A notebook has no stored outputs until its long runs are complete.
published=()
for notebook in notebooks/*.ipynb; do
    if grep -q '"output_type"' "$notebook"; then
        published+=("$notebook")
    else
        echo "nbval leaves out $notebook, which has no stored outputs."
    fi
done

# The stored outputs come from the published records alone, so hide all data and local records.
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
unset MPLBACKEND
PRIVTUNE_DATA="$scratch" PRIVTUNE_LOCAL="$scratch" PRIVTUNE_OFFLINE=1 TQDM_DISABLE=1 JUPYTER_PREFER_ENV_PATH=1 \
    "$python" -m pytest "${side_by_side[@]}" --dist loadscope --nbval --nbval-current-env "${published[@]}"
