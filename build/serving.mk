# make test-serving        real vLLM and SGLang servers do prefill and decode over podlink
# make test-serving-short  the connector against vLLM's scheduler, and one pair of vLLM servers
#
# vLLM pins its own PyTorch, so it has an environment of its own. SERVING_VENV=DIR uses one as it is.

SERVING_VENV ?= out/serving-venv
SERVING_PACKAGES := $(if $(filter file,$(origin SERVING_VENV)),$(SERVING_VENV)/.installed)
SERVING_PYTHON := PYTHONPATH='$(CURDIR)/bindings/python' '$(SERVING_VENV)/bin/python'
SERVING_PYTEST := $(SERVING_PYTHON) tests/frameworks/isolated.py -m pytest
VLLM_QUICK_TESTS := $(wildcard tests/serving/test_connector*.py) tests/serving/test_proxy.py

.PHONY: test-serving test-serving-short test-vllm serving-model

test-serving: test-vllm test-sglang

test-vllm: $(LIBRARY) serving-model
	$(SERVING_PYTEST) $(VLLM_QUICK_TESTS) tests/serving/test_vllm_servers.py

test-serving-short: $(LIBRARY) serving-model
	$(SERVING_PYTEST) $(VLLM_QUICK_TESTS) tests/serving/test_vllm_servers.py::TestTrainedModel

serving-model: $(SERVING_PACKAGES)
	$(SERVING_PYTHON) tests/serving/models.py

# uv unpacks these 9 GB in parallel, and leaves it to Python to compile the few modules that run.
out/serving-venv/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv==0.14.0
	$(@D)/bin/uv pip install --quiet --system-certs --python $(@D)/bin/python --group serving
	touch $@
