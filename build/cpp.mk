# The C++ headers and their GoogleTest tests. Like the C tests, each runs in three ways:
# `make run-cpp/asan/base` runs bindings/cpp/tests/base_test.cc in one of them.

CPP_HEADERS := $(wildcard bindings/cpp/include/podlink/*.hpp)
# These need another library's headers, so tests/frameworks compiles them.
CPP_OPTIONAL_HEADERS := $(addprefix bindings/cpp/include/podlink/,absl.hpp tensorflow.hpp torch.hpp)
CPP_FLAGS := -std=c++17 -pedantic $(WARNINGS) -Iinclude -Ibindings/cpp/include
CPP_TESTS := $(patsubst bindings/cpp/tests/%_test.cc,%,$(wildcard bindings/cpp/tests/*_test.cc))
CPP_EXAMPLES := $(patsubst bindings/cpp/examples/%.cc,%,$(wildcard bindings/cpp/examples/*.cc))

.PHONY: test-cpp test-cpp-no-exceptions lint-cpp
test: test-cpp
lint: lint-cpp

test-cpp: $(foreach way,plain asan tsan,$(addprefix run-cpp/$(way)/,$(CPP_TESTS))) \
	$(addprefix run-cpp-example/,$(CPP_EXAMPLES)) test-cpp-no-exceptions

test-cpp-no-exceptions: $(LIBRARY)
	@mkdir -p out/tests/cpp
	$(CXX) $(CPP_FLAGS) -fno-exceptions -pthread bindings/cpp/tests/no_exceptions.cc \
		-o out/tests/cpp/no_exceptions $(LINK_PODLINK)
	timeout 300 out/tests/cpp/no_exceptions 2>&1 | grep -qz 'int32, but the accessor asks for float.*aborted'

run-cpp/%: out/tests/cpp/% $(LIBRARY)
	timeout 300 $(FIXED_ADDRESSES) $< --gtest_brief=1

.PRECIOUS: out/tests/cpp/%
.SECONDEXPANSION:
out/tests/cpp/%: bindings/cpp/tests/$$(notdir $$*)_test.cc $(wildcard bindings/cpp/tests/*.hpp) $(CPP_HEADERS) $(HEADERS) | $(LIBRARY)
	@mkdir -p $(@D)
	$(CXX) $(CPP_FLAGS) -g1 $(SANITIZE_$(*D)) -pthread $< -o $@ $(LINK_PODLINK) -lgtest_main -lgtest

run-cpp-example/%: out/examples/% $(LIBRARY)
	timeout 300 $<

.PRECIOUS: out/examples/%
out/examples/%: bindings/cpp/examples/%.cc $(CPP_HEADERS) $(HEADERS) | $(LIBRARY)
	@mkdir -p $(@D)
	$(CXX) $(CPP_FLAGS) -pthread $< -o $@ $(LINK_PODLINK)

# Each header must stand alone, and serve programs that are built without exceptions.
lint-cpp:
	$(CXX) -x c++ $(CPP_FLAGS) -fno-exceptions -fsyntax-only $(filter-out $(CPP_OPTIONAL_HEADERS),$(CPP_HEADERS))
