"""The notebooks use only recmill's public names, and run."""

import ast

import nbformat
import pytest
from nbclient import NotebookClient

import recmill
from tests.support.paths import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_uses_only_public_names(path):
    code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    nodes = list(ast.walk(ast.parse(code)))
    modules = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert [name for name in modules if name.startswith(("recmill", "features", "trainer", "spark_jobs"))] == [
        "recmill"
    ]
    used_names = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "recmill"
    }
    assert used_names <= set(recmill.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_a_figure(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = NotebookClient(nbformat.read(path, 4), timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / path.name)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
