# make test-race   the C and Python tests of concurrency, against a library built with Go's -race
#
# The sanitizers of the other C tests cannot see what Go does, and capi has no Go tests.

RACE_LIBRARY := out/race/libpodlink.so
RACE_C_TESTS := core owner keeping node tensor feed dataset task_runner kv master pod response_cache
RACE_PYTHON_TESTS := node feeds task_runners kv kv_processes master master_processes pod pod_state response_cache

# A race ends its process at once. Its report goes to a file, because a test may expect a child
# process to die, or may never look at how it ended.
RACE_REPORTS = $(CURDIR)/out/race/reports/$(notdir $@)
define without_races
@rm -rf '$(RACE_REPORTS)' && mkdir -p '$(RACE_REPORTS)'
GORACE="halt_on_error=1 atexit_sleep_ms=0 log_path='$(RACE_REPORTS)/race'" $(1); status=$$?; \
	! grep -rh '' '$(RACE_REPORTS)' && exit $$status
endef

.PHONY: test-race run-race-python
test: test-race

test-race: $(addprefix run-race-c/,$(RACE_C_TESTS)) run-race-python

# The detector can watch Go's globals only at a low address, so the library asks to be loaded at one.
$(RACE_LIBRARY): $(SOURCES)
	GOFLAGS="$$($(GO) env GOFLAGS) -race" LDFLAGS_CC=-Wl,-Ttext-segment=0x80000000 build/library.sh $@
	ln -sf libpodlink.so $@.0

.PRECIOUS: out/race/tests/%
out/race/tests/%: tests/c/%_test.c $(wildcard tests/c/*.h) $(HEADERS) | $(RACE_LIBRARY)
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -O1 -g $(WARNINGS) -pthread -Iinclude $< -o $@ -Lout/race -lpodlink -Wl,-rpath,'$(CURDIR)/out/race'

run-race-c/%: out/race/tests/% $(RACE_LIBRARY)
	$(call without_races,timeout 300 $<)

run-race-python: $(RACE_LIBRARY) $(call packages,test)
	$(call without_races,PODLINK_LIBRARY='$(abspath $<)' $(RUN_PYTHON) -m pytest $(RACE_PYTHON_TESTS:%=tests/python/test_%.py))
