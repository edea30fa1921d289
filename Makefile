.PHONY: setup demo test lint docs

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt scripts/setup.sh
	scripts/setup.sh
	touch $@

demo: setup
	.venv/bin/nemo-ext demo

.venv/.installed-for-tests: .venv/.installed requirements/bridge.txt
	scripts/setup.sh --for-tests
	touch $@

test: .venv/.installed-for-tests
	.venv/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache --no-logo

docs: setup
	.venv/bin/python scripts/recipe_keys.py > docs/recipe-keys.md
