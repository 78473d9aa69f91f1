# make test-gpu      the tests of GPU memory and their benchmarks, on a real GPU
#
# It builds and installs nothing, so it runs on a machine with no Go and no network. $(PYTHON) must
# have PyTorch, NumPy and pytest.

.PHONY: test-gpu
test-gpu: export PYTHONPATH := $(CURDIR)/bindings/python
test-gpu:
	@test -f $(LIBRARY) || { echo "$(LIBRARY) is missing: run make, here or on another machine"; exit 1; }
	$(PYTHON) -c 'import torch; print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)'
	$(PYTHON) -m pytest tests/devices
	$(PYTHON) tests/bench/gpu_kv.py
	$(PYTHON) tests/bench/gpu_feed.py
