# Each target makes the virtual environment that it needs, with the versions in constraints.txt.
# To use the packages that are installed already instead, as on Colab: make TARGET VENV=
PYTHON ?= python3
VENV ?= .venv
RUN = $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
CORE = $(if $(VENV),$(VENV)/.core)
PLOT = $(if $(VENV),$(VENV)/.plot)
DEV = $(if $(VENV),$(VENV)/.dev)

.PHONY: sudoku think quickstart test test-all test-real lint gpu-check

think: $(PLOT)
	$(RUN) train.py config/think.py
	$(RUN) eval.py --model=runs/think --difficulty=4,8,12,24,36,48,72 --n_loops=4,8,12,24,36,54,108 --micro_batch=64
	$(RUN) plot.py runs/think --panels=exact_match --out=runs/think/think.png

sudoku: $(PLOT)
	$(RUN) train.py config/sudoku.py
	$(RUN) eval.py --model=runs/sudoku --n_loops=4,8,16,32,64,128 --limit=128
	$(RUN) eval.py --model=runs/sudoku --trace=True --difficulty=57 --n_loops=32 --limit=16
	$(RUN) plot.py runs/sudoku --panels=board --out=runs/sudoku/sudoku.png

quickstart: $(CORE)
	$(RUN) train.py config/quickstart.py
	$(RUN) sample.py --model=runs/quickstart --prompt="    def __init__(self" --max_new_tokens=500 --temperature=0.6

test: $(DEV)
	$(RUN) -m pytest -q -n 2 --dist=worksteal -m "not slow and not real"

test-all: test
	$(RUN) -m pytest -q -n 2 --dist=worksteal -m slow

test-real: $(DEV)
	LOOPLAB_DATA="$(abspath $(DATA))" $(RUN) -m pytest -q -m real tests/test_real.py

lint: $(DEV)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

gpu-check: $(DEV)
	$(RUN) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
	$(RUN) -m pytest -q -n 4 tests/test_cuda.py
	$(RUN) bench/gpu.py

# The checkout is run in place, so only the packages that it needs are installed.
$(VENV)/.core $(VENV)/.plot $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	$(RUN) -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
		groups = p['optional-dependencies']; \
		extras = sum(groups.values(), []) if '$*' == 'dev' else groups.get('$*', []); \
		print(*p['dependencies'], *(e for e in extras if 'looplab' not in e), sep='\n')" > $@.txt
	$(RUN) -m pip install -q --no-compile -c constraints.txt -r $@.txt
	$(RUN) -m compileall -qq -j0 -x '/tests?/' $(VENV) || true  # on all cores; pip would use one
	touch $@
