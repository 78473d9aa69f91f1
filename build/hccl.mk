# make standin      out/hccl/libhccd.so, a stand-in for the vendor's library; see docs/hccl.md

STANDIN := out/hccl/libhccd.so

.PHONY: standin
standin: $(STANDIN)
test-python: $(STANDIN)
lint-c: $(STANDIN) out/hccl/loop

$(STANDIN): $(wildcard tests/hccl/standin/*)
	@mkdir -p $(@D)
	$(CC) -std=c11 -O2 -g $(WARNINGS) -shared -fPIC -fvisibility=hidden -pthread $(filter %.c,$^) -o $@

out/hccl/loop: tests/bench/hccl/loop/loop.c $(STANDIN)
	$(CC) -std=c11 -O2 $(WARNINGS) -Itests/hccl/standin $< -o $@ -L$(@D) -lhccd -Wl,-rpath,'$$ORIGIN'
