# make flowfunc       out/flowfunc/libpodlink_udf.so, against the CANN in ASCEND_HOME_PATH
# make test-flowfunc  the same UDF against the tests' declarations, and the link handler; see docs/flowfunc.md

ASCEND_HOME_PATH ?= /usr/local/Ascend/ascend-toolkit/latest
# CANN's executor is built with the old ABI of libstdc++.
FLOWFUNC_ABI ?= 0

FLOWFUNC := bindings/flowfunc
FLOWFUNC_FILES := $(shell find $(FLOWFUNC) -type f) $(HEADERS)
# $(call build-udf,ABI,DIRECTORY THAT HOLDS flow_func,FLAGS). The executor supplies CANN's symbols.
build-udf = $(CXX) -std=c++14 $(WARNINGS) $(3) -D_GLIBCXX_USE_CXX11_ABI=$(1) -shared -fPIC -pthread \
	-Iinclude -I$(FLOWFUNC)/include -isystem '$(2)' $(FLOWFUNC)/examples/datadist_udf.cc \
	-o $@ -Wl,-z,nodelete $(LINK_PODLINK)

.PHONY: flowfunc test-flowfunc test-flowfunc-names
flowfunc: out/flowfunc/libpodlink_udf.so
test: test-flowfunc
test-flowfunc: run-flowfunc/0 run-flowfunc/1 run-link-handler/0 run-link-handler/1 test-flowfunc-names

out/flowfunc/libpodlink_udf.so: $(FLOWFUNC_FILES) | $(LIBRARY)
	@test -d '$(ASCEND_HOME_PATH)/include/flow_func' || { \
		echo "podlink: $(ASCEND_HOME_PATH) has no include/flow_func; install CANN, or set ASCEND_HOME_PATH" >&2; exit 1; }
	@mkdir -p $(@D)
	$(call build-udf,$(FLOWFUNC_ABI),$(ASCEND_HOME_PATH)/include,-O2 $(CXXFLAGS)) $(LDFLAGS)

# The stem is the value of _GLIBCXX_USE_CXX11_ABI. The new ABI also gets the sanitizers.
FLOWFUNC_SANITIZE_1 = $(SANITIZE_asan)

run-flowfunc/%: out/tests/flowfunc/%/udf_test out/tests/flowfunc/%/libpodlink_udf.so $(LIBRARY) standin
	timeout 300 $(FIXED_ADDRESSES) $< $(word 2,$^) '$(abspath $(STANDIN))' 2>$<.log || { cat $<.log; exit 1; }

.PRECIOUS: out/tests/flowfunc/%/udf_test out/tests/flowfunc/%/libpodlink_udf.so
out/tests/flowfunc/%/libpodlink_udf.so: $(FLOWFUNC_FILES) | $(LIBRARY)
	@mkdir -p $(@D)
	$(call build-udf,$*,$(FLOWFUNC)/tests,-g $(FLOWFUNC_SANITIZE_$*))

out/tests/flowfunc/%/udf_test: $(FLOWFUNC_FILES) tests/c/check.h
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -g $(WARNINGS) $(FLOWFUNC_SANITIZE_$*) -D_GLIBCXX_USE_CXX11_ABI=$* -pthread -rdynamic \
		-Iinclude -Itests/c -I$(FLOWFUNC)/tests $(FLOWFUNC)/tests/udf_test.cc -o $@ -ldl

run-link-handler/%: out/tests/flowfunc/%/link_handler_test $(LIBRARY)
	timeout 300 $(FIXED_ADDRESSES) $<

# The old ABI gets the optimiser, which has warnings of its own about arrays without a size.
.PRECIOUS: out/tests/flowfunc/%/link_handler_test
out/tests/flowfunc/%/link_handler_test: $(FLOWFUNC_FILES) tests/c/check.h | $(LIBRARY)
	@mkdir -p $(@D)
	$(CXX) -std=c++14 -pedantic $(WARNINGS) $(or $(FLOWFUNC_SANITIZE_$*),-O2) -D_GLIBCXX_USE_CXX11_ABI=$* -pthread \
		-Iinclude -Itests/c -I$(FLOWFUNC)/include -I$(FLOWFUNC)/tests $(FLOWFUNC)/tests/link_handler_test.cc -o $@ $(LINK_PODLINK)

test-flowfunc-names:
	for order in -DCANN_FIRST -UCANN_FIRST; do for name in -D -U; do \
		$(CXX) $(CPP_FLAGS) -I$(FLOWFUNC)/include $$order $${name}PODLINK_NO_GLOBAL_REQ_INFO \
			-I$(FLOWFUNC)/tests -fsyntax-only $(FLOWFUNC)/tests/names.cc || exit; \
	done; done
