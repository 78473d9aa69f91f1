# make test-compat   this checkout against the first release, which it builds from the git history

.PHONY: test-compat
test: test-compat

test-compat: $(LIBRARY) out/cuda/libcuda.so.1 $(call packages,test)
	$(RUN_PYTHON) -m pytest tests/compat
