PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

# Compiling every installed module would take longer than installing it; Python compiles those that it imports.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

.PHONY: run lab test lint pytest figures

run: .venv/installed
	$(BIN)/dlm run

lab: .venv/installed
	$(BIN)/dlm lab

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint pytest

pytest: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder

# Replaces the committed results. Use an idle machine.
figures: .venv/installed-dev
	$(BIN)/dlm bench --out figures
	$(BIN)/dlm bench corpus --out figures
	for part in calls job pretrained pretrained_large large_lead int8 serving editing limits hard_sudoku refinement scarce; do $(BIN)/dlm bench $$part --out figures/$$part.json || exit; done
	$(BIN)/dlm run --publish
	$(BIN)/python figures/report.py

# The tested PyTorch goes in first; the package itself accepts any from 2.11.
# The import comes before the extras, whose own requirements could hide a gap in ours.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable .
	$(BIN)/python -c "import dlm_helpers.cli.jupyter, dlm_helpers.notebook"
	$(INSTALL) --editable ".[pretrained]"
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[dev]"
	touch $@
