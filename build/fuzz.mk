# make fuzz   every fuzz test for FUZZ_TIME each; `make test` runs only their seeds

FUZZ_TIME ?= 10s

.PHONY: fuzz
fuzz:
	@grep -rHo --include='*_test.go' '^func Fuzz[A-Za-z0-9_]*' capi engine hccl tests | sort | \
	while IFS=': ' read -r file _ name; do \
		echo "$$name in $${file%/*}"; \
		$(GO) test "./$${file%/*}" -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZ_TIME) \
			-fuzzminimizetime 1s </dev/null || exit; \
	done
