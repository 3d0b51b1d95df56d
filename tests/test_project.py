"""The committed notebooks and documents."""

import re
import runpy

import nbformat
import pytest

from dlm_helpers.cli.jupyter import defaults_of, find_notebooks
from dlm_helpers.common.shipped import FIGURES, PACKAGE, ROOT

every_notebook = pytest.mark.parametrize("path", find_notebooks([]), ids=lambda path: path.stem)


def outputs_of(path):
    return [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", ())]


@every_notebook
def test_a_committed_notebook_ran_whole_and_shows_without_a_kernel(path):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert [cell.metadata["tags"] for cell in code if cell.metadata.get("tags")] == [["parameters"]]
    assert list(defaults_of(path))[:4] == ["preset", "device", "seed", "output_dir"]
    assert not any(re.search(r"^\s*[!%]", cell.source, re.M) for cell in code)
    assert "widgets" not in notebook.metadata and path.stat().st_size < 1e6
    outputs = outputs_of(path)
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert set(kinds) <= {"text/plain", "text/html", "text/markdown", "image/png", "image/gif"}
    assert kinds.count("image/png") > kinds.count("image/gif") and all(out.output_type != "error" for out in outputs)
    texts = [output.get("text") or output.data["text/plain"] for output in outputs]
    assert not any(re.search(r"(/home|/root|/tmp|/Users|site-packages)/|[A-Z]:\\Users", text) for text in texts)


@every_notebook
def test_a_notebook_has_two_or_three_exercises_and_checks_a_solution_to_each(path):
    cells = nbformat.read(path, 4).cells
    lesson, solutions = "\n".join(cell.source for cell in cells).split("## Solutions")
    checks = re.findall(r"^attempt(\(check_\d), (\w+\))", lesson, re.M)
    assert len(checks) in (2, 3)
    assert re.findall(r"^check_\d.*", solutions, re.M) == [f"{check[1:]}({name}" for check, name in checks]


def test_committed_listings_match_the_package():
    source = "".join(
        re.sub(r"\s", "", path.read_text(encoding="utf-8")) for path in [*PACKAGE.rglob("*.py"), *FIGURES.rglob("*.py")]
    )
    shown = [out.get("data", {}).get("text/markdown", "") for path in find_notebooks([]) for out in outputs_of(path)]
    blocks = [block for text in shown if text.startswith("```") for block in text[10:-3].split("\n\n\n")]
    assert blocks and [block[:60] for block in blocks if re.sub(r"\s", "", block) not in source] == []


def test_the_published_figures_come_from_the_result_files():
    for path, text in runpy.run_path(str(FIGURES / "report.py"))["updated_documents"]().items():
        assert path.read_text(encoding="utf-8") == text, "run: python figures/report.py"


def test_links_in_documents_and_notebooks_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("[a-z]*/README.md"), *ROOT.glob("notebooks/*.md")]
    texts = {path: path.read_text(encoding="utf-8") for path in pages}
    for path in find_notebooks([]):
        texts[path] = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    links = [(path, link) for path, text in texts.items() for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)]
    assert links and [link for path, link in links if not (path.parent / link).exists()] == []
