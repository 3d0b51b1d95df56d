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


def test_the_page_of_results_has_at_most_5000_words():
    assert len((FIGURES / "README.md").read_text(encoding="utf-8").split()) <= 5000


def prose_of(path):
    """Return the Markdown of a page or a notebook, without its blocks of code."""
    if path.suffix == ".ipynb":
        text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    else:
        text = path.read_text(encoding="utf-8")
    return re.sub(r"^```.*?^```", "", text, flags=re.M | re.S)


def anchors_of(path):
    """Return the anchors that GitHub gives to the headings of a page."""
    headings = re.findall(r"^#+ (.+)", prose_of(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_a_link_needs_its_file_and_its_heading(tmp_path):
    (page := tmp_path / "a.md").write_text("# Mercury 2's `claims`, again?\n```sh\n# a comment\n```\n")
    links = ["a.md", "#mercury-2s-claims-again", "a.md#mercury-2s-claims-again", "b.md", "a.md#other", "#a-comment"]
    assert [leads_somewhere(page, link) for link in links] == [True] * 3 + [False] * 3


def test_links_in_documents_and_notebooks_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("[a-z]*/*.md"), *find_notebooks([])]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page))]
    broken = [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not leads_somewhere(page, link)]
    assert links and broken == []
