.PHONY: setup demo test lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt scripts/setup.sh
	scripts/setup.sh
	touch $@

demo: setup
	.venv/bin/nemo-ext demo

test: setup
	.venv/bin/pytest

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
