# Each target makes the virtual environment that it needs, with the versions in constraints.txt: see setup.sh.
# PYTHON names the interpreter to make it with, and TORCH_INDEX the package index to take torch from.
# To use installed packages instead, as on Colab: make TARGET VENV=
VENV ?= .venv
RUN = $(if $(VENV),$(VENV)/bin/python,$(or $(PYTHON),python3))
TUNED_UNTIED = --n_loops=12 --muon_lr=0.008 --max_steps=550
HARD_SUDOKU = 8..........36......7..9.2...5...7.......457.....1...3...1....68..85...1..9....4..

.PHONY: reason search sudoku think quickstart test test-all test-real lint gpu-check core plot dev

reason: plot
	export OMP_NUM_THREADS=1; \
	$(RUN) train.py config/prosqa.py config/reading/untied.py $(TUNED_UNTIED) --out_dir=runs/prosqa_untied > /dev/null & \
	$(RUN) train.py config/prosqa.py && wait $$!
	$(RUN) bench/reason.py runs/prosqa runs/prosqa_untied --out=runs/prosqa/reason.png --story=runs/prosqa/story.txt
	$(RUN) sample.py --model=runs/prosqa --prompt_file=runs/prosqa/story.txt --n_loops=24

search: plot
	$(RUN) train.py config/sudoku_search.py --max_steps=3000 --out_dir=runs/search
	$(RUN) sample.py --model=runs/search --prompt=$(HARD_SUDOKU) --n_loops=65536
	$(RUN) bench/sudoku_search.py runs/search --puzzle=$(HARD_SUDOKU) --out=runs/search/search.png

think: plot
	$(RUN) train.py config/think.py
	$(RUN) eval.py --model=runs/think --difficulty=4,8,12,24,36,48,72 --n_loops=4,8,12,24,36,54,108 --micro_batch=64
	$(RUN) plot.py runs/think --panels=exact_match --out=runs/think/think.png

sudoku: plot
	$(RUN) train.py config/sudoku.py
	$(RUN) eval.py --model=runs/sudoku --n_loops=4,8,16,32,64,128 --limit=128
	$(RUN) eval.py --model=runs/sudoku --trace=True --difficulty=57 --n_loops=32 --limit=16
	$(RUN) plot.py runs/sudoku --panels=board --out=runs/sudoku/sudoku.png

quickstart: core
	$(RUN) train.py config/quickstart.py
	$(RUN) sample.py --model=runs/quickstart --prompt="    def __init__(self" --max_new_tokens=500 --temperature=0.6

test: dev
	$(RUN) -m pytest -q -n 2 --dist=worksteal -m "not slow and not real"

test-all: test
	$(RUN) -m pytest -q -n 2 --dist=worksteal -m slow

test-real: dev
	LOOPLAB_DATA="$(abspath $(DATA))" $(RUN) -m pytest -q -m real tests/test_real.py

lint: dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

gpu-check: dev
	$(RUN) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
	$(RUN) -m pytest -q -n 4 tests/test_cuda.py
	$(RUN) bench/gpu.py

core plot dev:
	@$(if $(VENV),PYTHON="$(PYTHON)" sh setup.sh "$(VENV)" $@,$(if $(TORCH_INDEX),$(error TORCH_INDEX has no effect without a VENV),true))
