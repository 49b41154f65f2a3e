import ast
import re
import subprocess
import sys

import pytest

from conftest import ROOT


def test_the_core_imports_nothing_heavy():
    heavy = ["smac", "dask", "distributed", "seaborn", "matplotlib", "IPython", "papermill", "torchvision", "sklearn"]
    heavy += ["transformers", "datasets", "timm"]
    code = f"import sys, privtune; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("feedback", "leakage data lab cli"),
        ("leakage", "feedback data lab cli"),
        ("models", "feedback leakage data lab cli"),
        ("data", "feedback leakage lab cli"),
    ],
)
def test_imports_run_one_way(package, forbidden):
    imported = set()
    for path in (ROOT / "lib" / "privtune" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names}
    ours = {name.split(".")[1] for name in imported if name.startswith("privtune.")}
    assert ours and not ours & set(forbidden.split())


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names := {})
    assert names["holder"].spent > 0


def test_links_lead_somewhere():
    for page in [
        ROOT / "README.md",
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("notebooks/*.ipynb"),
        ROOT / "results/laptop/README.md",
    ]:
        for target in re.findall(
            r"\]\((?!https?:|#)([\w./-]+)(?:#[\w-]+)?\)", re.sub(r"(?s)```.*?```", "", page.read_text())
        ):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
