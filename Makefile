PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
TORCH_DONE := .venv/torch-$(TORCH).done
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard elasticrl/csrc/*/*)
DEMO := runs/demo/$(shell date +%Y%m%d-%H%M%S)

.PHONY: train test test-slow lint

train: .venv/runtime.done
	$(BIN)/elasticrl train --peers 2 --config-name cartpole savedir=$(DEMO)
	@$(BIN)/elasticrl eval $(DEMO) --episodes 32
	@echo "CartPole counts as solved at 475. To train NetHack:"
	@echo "  $(BIN)/python -m elasticrl.experiment"

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: .venv/dev.done
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(TORCH_DONE): | $(BIN)/pip
	$(BIN)/pip install --quiet torch==$(TORCH)
	@rm -f .venv/torch-*.done
	@touch $@

.venv/runtime.done: $(TORCH_DONE) $(BUILD_INPUTS)
	$(INSTALL) --editable .
	@touch $@

.venv/dev.done: $(TORCH_DONE) $(BUILD_INPUTS)
	$(INSTALL) --editable '.[dev]'
	@touch .venv/runtime.done $@
