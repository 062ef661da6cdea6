VENV ?= .venv
BIN := $(VENV)/bin
export VENV

.PHONY: demo test test-slow lint setup wheels

demo: setup
	@$(BIN)/recmill demo

test: setup
	$(BIN)/pytest -m "not slow"

test-slow: setup
	@bash packaging/s3-server.sh || echo "Those tests will be skipped."
	$(BIN)/pytest -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup:
	@bash packaging/setup.sh

wheels: setup
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist . ./packaging/fbgemm-cpu
