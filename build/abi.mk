# make abi  records the C interface in capi/abi.txt; see docs/contributing.md

.PHONY: abi
abi:
	$(PYTHON) tests/python/c_abi.py
