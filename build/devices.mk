# make test-devices  the tests of GPU memory, on out/cuda/libcuda.so.1: a stand-in for the driver

CUDA_STANDIN := out/cuda/libcuda.so.1
# NVIDIA's wheels get a folder of their own, since PyTorch pins other versions of them.
NVIDIA := out/cuda/nvidia
CUDA_INCLUDE := $(NVIDIA)/nvidia/cu13/include
ON_STANDIN := LD_LIBRARY_PATH='$(abspath $(dir $(CUDA_STANDIN)))'$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}

.PHONY: test-devices
test: test-devices
lint-c test-frameworks: $(CUDA_STANDIN)

# --capture=sys lets the stand-in's last line through, if it aborts pytest itself.
test-devices: $(LIBRARY) $(CUDA_STANDIN) out/cuda/gpu_test $(call packages,test)
	CUDA_STANDIN='$(abspath $(CUDA_STANDIN))' $(GO) test -race -count=1 ./tests/cuda ./engine/cuda
	$(ON_STANDIN) timeout 300 out/cuda/gpu_test --gtest_brief=1
	$(ON_STANDIN) $(RUN_PYTHON) -m pytest --capture=sys tests/devices

out/cuda/gpu_test: tests/cuda/cpp/gpu_test.cc $(CUDA_STANDIN) $(CPP_HEADERS) $(HEADERS) | $(LIBRARY)
	$(CXX) $(CPP_FLAGS) -Ibindings/cpp/tests -isystem $(CUDA_INCLUDE) -pthread $< -o $@ \
		$(LINK_PODLINK) $(CUDA_STANDIN) -lgtest_main -lgtest

$(NVIDIA)/.installed: pyproject.toml | $(call packages,pip)
	rm -rf $(@D)
	'$(VENV)/bin/python' -m pip install --quiet --no-deps --target $(@D) --group devices
	touch $@

out/cuda/errors.inc: $(NVIDIA)/.installed
	sed -nE 's/^ *(CUDA_SUCCESS|CUDA_ERROR_[A-Z0-9_]+) *=.*/NAME(\1)/p' $(CUDA_INCLUDE)/cuda.h > $@

$(CUDA_STANDIN): $(wildcard tests/cuda/standin/*) out/cuda/errors.inc
	$(CC) -std=gnu2x -D_GNU_SOURCE -O2 -g $(WARNINGS) -shared -fPIC -fvisibility=hidden -pthread \
		-isystem $(CUDA_INCLUDE) -I$(@D) -Wl,-soname,$(@F),-z,defs,-z,nodelete $(filter %.c,$^) -o $@
