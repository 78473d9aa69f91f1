# make standin   out/hccl/libhccd.so, a stand-in for the vendor's library; see docs/hccl.md

STANDIN := out/hccl/libhccd.so

.PHONY: standin
standin: $(STANDIN)
test-python bench lint-c: $(STANDIN)

$(STANDIN): $(wildcard tests/hccl/standin/*)
	@mkdir -p $(@D)
	$(CC) -std=c11 -O2 -g $(WARNINGS) -shared -fPIC -fvisibility=hidden -pthread $(filter %.c,$^) -o $@
