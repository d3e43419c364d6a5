BIN := .venv/bin
LOCAL_UV := $(CURDIR)/.uv/bin/uv
UV := $(or $(shell command -v uv),$(LOCAL_UV))
UV_PREREQUISITE := $(if $(shell command -v uv),,.uv/installed)
# No dependency is compiled: pyspark and autograd-gamma have no wheel, but are pure Python.
# Without precompiled bytecode, each command starts about 3 s later.
INSTALL := "$(UV)" pip install --quiet --compile-bytecode \
    --only-binary :all: --no-binary pyspark --no-binary autograd-gamma --no-binary prs-spark

.PHONY: demo test test-quick test-cluster test-oldest lint docs pins

demo: .venv/installed
	$(BIN)/prs-spark demo --executor spark --out demo --overwrite

test: .venv/test-installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --cov

# Run only the tests that need no JVM.
test-quick: .venv/test-installed
	$(BIN)/pytest --numprocesses 2 -m 'not jvm'

# Tests with real servers and injected faults, which are too slow to run on every change.
# The S3 test needs SeaweedFS's `weed`.
test-cluster: .venv/test-installed
	$(INSTALL) --python .venv --constraint constraints.txt --editable '.[cluster-test]'
	$(BIN)/pytest -rs tests/cluster

# Run every command on each executor and backend, at the oldest supported versions.
# Spark 4.0 runs only on Java 17 or 21.
OLDEST_JAVA_HOME ?= $(firstword $(wildcard /usr/lib/jvm/*-21-* /usr/lib/jvm/*-17-*) $(JAVA_HOME))
test-oldest: | $(UV_PREREQUISITE)
	PYENV_VERSION=3.12 "$(UV)" venv --quiet --clear --python 3.12 .venv-oldest
	$(INSTALL) --python .venv-oldest --editable . pytest \
	    'pyspark[connect]==4.0.1' 'delta-spark==4.4.1' 'numpy==2.1.*' 'pyarrow==19.*' 'scipy==1.15.*'
	JAVA_HOME="$(OLDEST_JAVA_HOME)" .venv-oldest/bin/pytest tests/parity

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy docs/generate_api.py
	$(BIN)/lint-imports

# Regenerate docs/api.md from the docstrings.
docs: .venv/installed
	$(BIN)/python docs/generate_api.py

# Update constraints.txt to the latest release of each dependency.
pins: | $(UV_PREREQUISITE)
	"$(UV)" pip compile --quiet --upgrade --universal --no-annotate --custom-compile-command 'make pins' \
	    --python-version "$$(cat .python-version)" --extra test --extra lint --extra cluster-test \
	    --output-file constraints.txt pyproject.toml

# Run outside the checkout, where a version manager does not look for the interpreter in .python-version.
.uv/installed:
	cd / && PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --only-binary :all: --upgrade \
	    --target "$(CURDIR)/.uv" uv
	touch $@

.venv/created: .python-version | $(UV_PREREQUISITE)
	"$(UV)" venv --quiet --clear .venv
	touch $@

.venv/installed: .venv/created pyproject.toml constraints.txt | $(UV_PREREQUISITE)
	$(INSTALL) --python .venv --constraint constraints.txt --editable .
	$(BIN)/python -m compileall -q prs_spark
	touch $@

.venv/test-installed: .venv/installed | $(UV_PREREQUISITE)
	$(INSTALL) --python .venv --constraint constraints.txt --editable '.[test,lint]'
	touch $@
