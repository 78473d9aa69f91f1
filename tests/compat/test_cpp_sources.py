"""The first release's C++ programs compile against this checkout's headers."""

import os

import commits
import pytest
from conftest import RELEASE
from helpers import ROOT, run

# What a user may have written beside the release's classes.
OWN_HELPERS = """
#include <podlink/podlink.hpp>

std::ostream &operator<<(std::ostream &out, const podlink::TensorShape &shape);
namespace podlink {
std::ostream &operator<<(std::ostream &out, const Tensor &tensor) { return out << tensor.dims(); }
}
void Call(podlink::MasterInterface *master, const podlink::RunStepRequest &request);

void Use(std::ostream &out, podlink::LocalMaster *master, std::vector<std::string> names) {
  podlink::Tensor none({});
  out << none << none.shape();

  podlink::RunStepRequest request;
  *request.mutable_fetch() = {names.begin(), names.end()};
  *request.mutable_fetch() = {"a", "b"};
  *request.mutable_fetch() = {};
  std::swap(*request.mutable_target(), names);
  Call(master, request);

  podlink::tpu::TpuCompilationCacheRpcLookup lookup("", 0), moved = std::move(lookup);
  lookup = std::move(moved);
}
"""


# Common names, of the program's own and of a framework, that data sets must leave unambiguous.
OWN_NAMES = """
#include <podlink/podlink.hpp>

using namespace podlink;
namespace framework {
struct Dataset {};
struct DatasetOptions {};
namespace datasets {}
}
using namespace framework;
using namespace datasets;
struct Task {};
struct Worker {};
struct Request {};
struct Options {};
struct Pass {};
struct Remainder {};
void Delegate(Dataset, DatasetOptions, Task, Worker, Request, Options, Pass, Remainder);
auto *delegate = &Delegate;
"""
OWN_KV = """
struct Slice {};
struct Part {};
struct Region {};
struct Link {};
struct Claim {};
void Renew(Slice, Part, Region, Link, Claim);
auto *renew = &Renew;
auto *publish = &PublishHold;
auto pull = &RemoteCache::Pull;
TransferOptions options{std::chrono::seconds(1), "tag", {0, 1}, {}, true};
"""
OWN_GLOBAL = "Dataset dataset; Dataset *Get() { return &dataset; }"


@pytest.fixture
def release():
    try:
        return commits.build(RELEASE)
    except commits.NoSuchCommit as error:
        pytest.skip(f"NOT TESTED against the release: {error}")


def compile_against(tree, *sources):
    flags = ["-std=c++17", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    includes = [f"-I{tree}/include", f"-I{tree}/bindings/cpp/include"]
    run(os.environ.get("CXX", "c++"), *flags, *includes, *sources)


@pytest.mark.timeout(900)
def test_a_programs_own_helpers_do_not_clash_with_later_names(release, tmp_path):
    source = tmp_path / "helpers.cc"
    source.write_text(OWN_HELPERS + OWN_NAMES + OWN_KV + OWN_GLOBAL)
    compile_against(release, source)
    compile_against(ROOT, source)


@pytest.mark.timeout(900)
def test_a_program_that_takes_up_data_sets_keeps_its_own_names(tmp_path):
    source = tmp_path / "names.cc"
    source.write_text("#include <podlink/dataset.hpp>" + OWN_NAMES + "dataset::Dataset *theirs;")
    compile_against(ROOT, source)


@pytest.mark.timeout(900)
def test_the_released_examples_and_tests_compile(release):
    tree = release / "bindings/cpp"
    sources = [*tree.glob("examples/*.cc"), *tree.glob("tests/*_test.cc")]
    assert len(sources) == 10
    compile_against(ROOT, *sources)
