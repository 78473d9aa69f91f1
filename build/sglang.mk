# make test-sglang  real SGLang servers, and vLLM's Mooncake connector, over podlink.mooncake
#
# SGLang pins other versions than vLLM, and kernels that need a GPU. So it gets a folder of its own,
# without its dependencies, which the tests put in front of the environment of build/serving.mk.

.PHONY: test-sglang

test-sglang: $(LIBRARY) serving-model out/sglang/.installed
	$(SERVING_PYTEST) tests/serving/test_sglang.py tests/serving/test_vllm_mooncake.py

out/sglang/.installed: tests/serving/sglang-requirements.txt | $(SERVING_PACKAGES)
	rm -rf $(@D)
	'$(SERVING_VENV)/bin/python' -m pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	touch $@
