import nbformat
import pytest
from nbclient import NotebookClient
from nets import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_the_notebook_runs_and_shows_its_results(path, tmp_path):
    if "import torch" in path.read_text("utf-8"):
        pytest.importorskip("torch", reason="torch is no dependency; see benchmarks/in_pytorch.py")
    for name in ("calibration", "datasets.txt", "pyproject.toml"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "notebooks").mkdir()
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path / "notebooks"}}).execute()
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    assert any("SQNR" in data.get("text/plain", "") for data in shown)
    assert any(data.keys() & {"image/png", "image/svg+xml"} for data in shown)
