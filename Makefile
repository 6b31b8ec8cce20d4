PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the first install, such as PINS="torch==2.11.0 'numpy<2.4'".
PINS ?=
PYTEST_ARGS ?=

BIN := $(VENV)/bin
VLLM_TESTS := tests/integrations/vllm_plugin
SGLANG_TESTS := tests/integrations/sglang_plugin
# The newest release that the plug-in serves is in $(VLLM_TESTS)/requirements.txt.
OLDEST_VLLM := vllm==0.34.0 compressed-tensors==0.17.0

.PHONY: demo test test-compile test-trained test-vllm test-vllm-oldest test-sglang lint

demo: $(VENV)/.installed
	$(BIN)/segment-gemm demo

# Many tests start processes, which should not each compile the package to bytecode again.
test: $(VENV)/.installed-test
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 -m 'not compiles' $(PYTEST_ARGS)

# Compiles the kernels for several GPUs, none of which has to be present, and reads the result.
test-compile: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 -m compiles $(PYTEST_ARGS)

# A trained model, which it downloads, against Transformers' own code.
test-trained: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 3 -rP --show-capture=stdout tests/integrations/trained_model.py $(PYTEST_ARGS)

# The vLLM plug-in against the real vLLM, on the CPU.
test-vllm: $(VENV)/vllm/.installed
	REQUIRE_VLLM=1 PYTHONPATH=$(abspath $(VENV))/vllm \
		$(BIN)/python -m pytest $(VLLM_TESTS) $(PYTEST_ARGS)

test-vllm-oldest: $(VENV)/vllm/.installed $(VENV)/vllm-oldest/.installed
	REQUIRE_VLLM=1 PYTHONPATH=$(abspath $(VENV))/vllm-oldest:$(abspath $(VENV))/vllm \
		$(BIN)/python -m pytest $(VLLM_TESTS) $(PYTEST_ARGS)

# The SGLang plug-in in SGLang's real model runner, on the CPU. Its ranks share their bytecode.
test-sglang: $(VENV)/sglang/.installed
	REQUIRE_SGLANG=1 PYTHONPATH=$(abspath $(VENV))/sglang PYTHONDONTWRITEBYTECODE= \
		$(BIN)/python -m pytest $(SGLANG_TESTS) $(PYTEST_ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e . $(PINS)
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[test]' $(PINS)
	touch $@ $(VENV)/.installed

# Each engine is in a folder of its own, which the other tests do not see.
$(VENV)/vllm/.installed $(VENV)/sglang/.installed: $(VENV)/%/.installed: \
		tests/integrations/%_plugin/needs.txt tests/integrations/%_plugin/requirements.txt \
		| $(VENV)/.installed-test
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --target $(@D) -r $(word 1,$^)
	$(BIN)/pip install --quiet --no-compile --target $(@D) --no-deps -r $(word 2,$^)
	touch $@

$(VENV)/vllm-oldest/.installed: Makefile | $(VENV)/.installed-test
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --target $(@D) --no-deps $(OLDEST_VLLM)
	touch $@
