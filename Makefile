VENV := .venv
PYTHON ?= python3
# DeepSpeed finds ninja on the PATH when it builds its operators.
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: install quickstart test test-quick lint docs wheel-check bench

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@

quickstart: install
	$(VENV)/bin/lit-rlhf fit --config configs/quickstart.yaml

# Many tests start Python anew, and should not each compile the package.
test: install
	$(VENV)/bin/python -m compileall -q lit_rlhf
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup

test-quick: install
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup -m "not slow and not lengthy"

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: install
	$(VENV)/bin/mkdocs build --strict

wheel-check: install
	.ci/check-wheel

bench: install
	$(VENV)/bin/python -m benchmarks.speed $(ARGS)
