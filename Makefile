PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo quick test test-all test-newest check-pins lint proofs

demo: .venv/models.installed
	$(BIN)/crossrank generate ibm-granite/granite-3.1-1b-a400m-instruct --ranks 2 \
		--prompt "Explain in two sentences what a mixture-of-experts model is."

quick: .venv/test.installed
	$(BIN)/python scripts/quick.py

test: .venv/test.installed
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-all: .venv/test.installed
	$(BIN)/pytest -q -n 2 --dist loadfile

# The newest release of every dependency, whatever the pins say, in an environment of its own.
test-newest: .venv/lint.installed
	$(BIN)/uv venv --quiet --allow-existing --seed --python $(PYTHON) .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest --upgrade --editable ".[test]"
	PATH="$(CURDIR)/.venv-newest/bin:$$PATH" pytest -q -n 2 --dist loadfile -m "not slow"

check-pins: .venv/lint.installed
	for version in 3.11 3.13; do \
		$(BIN)/uv pip compile --quiet pyproject.toml --extra test --constraint constraints.txt \
			--python-platform x86_64-manylinux_2_34 --python-version $$version > /dev/null || exit 1; \
	done

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_structure.py

# Needs Spin and gcc, but no Python packages.
proofs:
	$(PYTHON) scripts/check_proofs.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
