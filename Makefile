PYTHON ?= python3
RECIPE ?= default
export PATH := $(CURDIR)/.venv/bin:$(PATH)

# The default recipe runs here. Any other gets a workspace of its own under runs/.
WORKSPACE := $(if $(filter default,$(RECIPE)),.,runs/$(RECIPE))

LABS := $(basename $(notdir $(wildcard recipes/lab*.yaml)))

.PHONY: install run $(LABS) lint docs site test test-all gpu

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt pip
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	.venv/bin/python -m pip install --quiet --constraint constraints.txt reasoning-gym \
		|| echo "Going on without reasoning-gym, which is optional and needs a C compiler."
	.venv/bin/python -m pip install --quiet --constraint constraints.txt textworld \
		|| echo "Going on without textworld, which is optional and needs a C compiler."
	touch $@

run: install
	@.venv/bin/reflectory init $(WORKSPACE) --recipe $(RECIPE) \
		$(if $(wildcard $(WORKSPACE)/params.yaml),--update)
	@# The report stage prints the results, so they are asked for only if it did not run.
	cd $(WORKSPACE) && touch .reflectory/started && dvc repro \
		&& { test records/report.json -nt .reflectory/started || reflectory results; }

$(LABS):
	$(MAKE) run RECIPE=$@
	cd runs/$@ && reflectory claims --into ../../docs/explanation/lab-results.md

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

# Rewrites what is generated from the code: the tables of keys and methods, the API, the schema.
docs: install
	.venv/bin/python tools/reference.py
	.venv/bin/python tools/api_reference.py
	.venv/bin/python tools/schema.py

# Builds the manual as a site. `make test` builds it too, and fails on a broken link.
site: install
	.venv/bin/mkdocs build
	@echo "Open .site/index.html, or run .venv/bin/mkdocs serve to have search as well."

test: lint
	.venv/bin/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

test-all: lint
	.venv/bin/pytest --numprocesses 2 --dist loadgroup

# Checks and times the CUDA paths on one GPU. Once installed, it needs no network.
gpu: install
	.venv/bin/pytest -m gpu
	.venv/bin/python benchmarks/against_trl.py --device cuda --precision bf16 --model qwen3-1.7b \
		--steps 5 --micro-batches 8 16 32
