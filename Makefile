PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
TORCH_DONE := .venv/torch-$(TORCH).done
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard elasticrl/csrc/*/*)
DEMO := runs/demo/$(shell date +%Y%m%d-%H%M%S)
GPU_EXTRA := $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo "[cuda]")
STEPS ?= 1200000
GAMES ?= 64
# Some images set it, and then each of the tests' processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-slow lint docs

train: .venv/runtime.done
	$(BIN)/elasticrl train --peers 2 --config-name nethack_small savedir=$(DEMO) total_steps=$(STEPS)
	@echo; echo "Random play, with the same actions and masks:"
	@$(BIN)/elasticrl eval $(DEMO) --episodes $(GAMES) --random | grep -E '^( +mean|Score|Depth)'
	@echo; echo "The agent that has just been trained:"
	@$(BIN)/elasticrl eval $(DEMO) --episodes $(GAMES) | grep -v '^Mean return'
	@echo; echo "To go on training it (Ctrl-C saves, and the same command resumes):"
	@echo "  $(BIN)/elasticrl train --config-name nethack_small savedir=$(DEMO)"

test: lint docs
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: .venv/dev.done
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.done
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(TORCH_DONE): | $(BIN)/pip
	$(BIN)/pip install --quiet torch==$(TORCH)
	@rm -f .venv/torch-*.done
	@touch $@

.venv/runtime.done: $(TORCH_DONE) $(BUILD_INPUTS)
	$(INSTALL) --editable '.$(GPU_EXTRA)'
	@touch $@

.venv/dev.done: $(TORCH_DONE) $(BUILD_INPUTS)
	$(INSTALL) --editable '.[dev]'
	@touch .venv/runtime.done $@
