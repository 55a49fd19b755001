PYTHON ?= python3
RECIPE ?= default
GPU_PYTHON_VERSION ?= 3.12
export PATH := $(CURDIR)/.venv/bin:$(PATH)

# The default recipe runs here. Any other gets a workspace of its own under runs/.
WORKSPACE := $(if $(filter default,$(RECIPE)),.,runs/$(RECIPE))

LABS := $(basename $(notdir $(wildcard recipes/lab*.yaml))) evolving
# Each has a table of its own on the page of results.
TRIALS := strategies strategies_large strategies_in_episodes distilled_vote scenes zooming
# Any other recipe with `claims` has its rows in the table of results.
CLAIMING := $(filter-out $(LABS) $(TRIALS),$(basename $(notdir $(shell grep -l '^claims:' recipes/*.yaml))))

.PHONY: install run $(LABS) $(TRIALS) $(CLAIMING) lint docs site test test-all test-vllm test-gpu gpu gpu-wheels

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt pip
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	.venv/bin/python -m pip install --quiet --constraint constraints.txt reasoning-gym \
		|| echo "Going on without reasoning-gym, which is optional and needs a C compiler."
	.venv/bin/python -m pip install --quiet --constraint constraints.txt textworld \
		|| echo "Going on without textworld, which is optional and needs a C compiler."
	command -v bwrap >/dev/null || { \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv/bubblewrap --channel conda-forge bubblewrap \
		&& ln -sf ../bubblewrap/bin/bwrap .venv/bin/bwrap; } \
		|| echo "Going on without bubblewrap, which is optional and runs a model's code on Linux."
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
	$(MAKE) docs

$(TRIALS):
	$(MAKE) run RECIPE=$@
	cd runs/$@ && reflectory claims --into ../../docs/explanation/results.md
	$(MAKE) docs

$(CLAIMING): install
	if grep -q data/banking77 recipes/$@.yaml && ! test -d runs/$@/data/banking77; then \
		.venv/bin/reflectory download banking77 runs/$@; fi
	$(MAKE) run RECIPE=$@
	cd runs/$@ && reflectory claims --results --into ../../docs/explanation/results.md
	$(MAKE) docs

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

# Tests against a real vLLM server, which it installs in an environment of its own.
test-vllm: install
	sh tools/test_vllm.sh

# Every test that needs CUDA, which includes training each method.
test-gpu: install
	.venv/bin/python -c 'import torch; assert torch.cuda.is_available(), "There is no CUDA GPU."'
	.venv/bin/pytest -m gpu

# Tests and times the CUDA paths on one GPU, in ten minutes. It needs .venv, or else gpu-wheels.
gpu:
	PYTHON=$(PYTHON) sh tools/gpu_check.sh $(GPU_OPTIONS)

# Downloads what `make gpu` needs beyond a usual PyTorch image, for a machine with no network.
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --dest .wheels --constraint constraints.txt --no-deps \
		--only-binary :all: --python-version $(GPU_PYTHON_VERSION) --platform manylinux2014_x86_64 \
		pydantic pydantic-core annotated-types typing-extensions typing-inspection \
		trl datasets dill multiprocess
