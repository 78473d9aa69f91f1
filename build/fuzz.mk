# make fuzz   every fuzz test on FUZZ_RUNS inputs; `make test` runs only their seeds

# A count, because Go can report the end of a time limit as a failure.
FUZZ_RUNS ?= 50000

.PHONY: fuzz
fuzz:
	@grep -rHo --include='*_test.go' '^func Fuzz[A-Za-z0-9_]*' capi engine hccl tests | sort | \
	while IFS=': ' read -r file _ name; do \
		echo "$$name in $${file%/*}"; \
		$(GO) test "./$${file%/*}" -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZ_RUNS)x \
			-fuzzminimizetime 100x </dev/null || exit; \
	done
