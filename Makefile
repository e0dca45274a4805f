PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu test-slow lint bench clean

demo: .venv/has-demo
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup $(ARGS)

test-gpu: .venv/has-test
	$(BIN)/python -m pytest -q --device cuda $(ARGS)

test-slow: .venv/has-test
	$(BIN)/python -m pytest -q -m slow $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv build dist

# One stamp for each extra, so that a target installs only what it needs.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
