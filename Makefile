PYTHON ?= python3
PYTEST_ARGS ?=
# Tiny models gain nothing from threads, so the tests run in two processes of one thread each.
WORKERS ?= -n 2 --dist worksteal
ONE_THREAD = OMP_NUM_THREADS=1

.PHONY: demo test test-tl4 test-exhaustive gpu newest-transformers lint

demo: .venv/installed
	.venv/bin/steerlens sweep

test: .venv/tools
	$(ONE_THREAD) .venv/bin/pytest $(WORKERS) $(PYTEST_ARGS)

test-tl4: newest-transformers
	$(ONE_THREAD) .venv-tl4/bin/pytest $(WORKERS) $(PYTEST_ARGS)

test-exhaustive: .venv/tools newest-transformers
	.venv/bin/pip install -q -c constraints.txt jupyterlab
	$(ONE_THREAD) .venv/bin/pytest $(WORKERS) -m exhaustive $(PYTEST_ARGS)
	$(ONE_THREAD) .venv-tl4/bin/pytest $(WORKERS) -m exhaustive $(PYTEST_ARGS)

gpu: .venv/tools
	.venv/bin/python benchmarks/gpu.py

lint: .venv/tools
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Unpinned, and even past the cap that TransformerLens declares, about which pip complains.
newest-transformers: .venv-tl4/tools
	.venv-tl4/bin/pip install -q --upgrade transformers
	@.venv-tl4/bin/pip list 2>/dev/null | grep '^transformers '

.venv/installed: TRANSFORMER_LENS = 3.9.0
.venv-tl4/installed: TRANSFORMER_LENS = 4.5.0
.venv/installed .venv-tl4/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -c constraints.txt -e . transformer-lens==$(TRANSFORMER_LENS)
	touch $@

# repeng checks our GGUF files, and probelab our pooling. We need none of their requirements.
# Of lm-eval's, our tasks need only sacrebleu, and some of the others must be built.
.venv/tools .venv-tl4/tools: %/tools: %/installed
	$(@D)/bin/pip install -q -c constraints.txt -e ".[test,lint]"
	$(@D)/bin/pip install -q --no-deps repeng==0.4.0 probelab==0.1.0 lm-eval==0.4.13
	touch $@
