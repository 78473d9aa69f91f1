// Loads the example UDF as an executor does, and drives it: udf_test UDF_LIBRARY STAND_IN.
// HCCL gives a process one IP, so the program starts itself again for each side of a transfer.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>

#include <chrono>
#include <numeric>

#include "executor.hpp"

namespace {

using Ints = std::vector<int32_t>;
using Strings = std::vector<AscendString>;

constexpr uint64_t kNone = UINT64_MAX, kAmple = 60000000, kPrompt = 1, kDecoder = 2;
constexpr int kFirstOutput = 100;

std::string udf_library, stand_in;
uint32_t prompt_ip = inet_addr("127.0.0.1"), decoder_ip = inet_addr("127.0.0.2");

const std::map<std::string, int> kSlots = {
    {"cluster_update_link", 0}, {"cluster_unlink", 1}, {"cache_allocate", 2},
    {"cache_deallocate", 3},    {"cache_get", 4},      {"cache_copy", 6},
    {"cache_remove_index", 7},  {"cache_pull", 8},     {"switch_role", 9},
    {"cache_transfer", 10},     {"initialize", 11},    {"check_link", 12}};

template <class... Fields>
std::string Pack(Fields... fields) {
  return (std::string(reinterpret_cast<const char *>(&fields), sizeof fields) + ...);
}

template <class... Fields>
std::string Words(Fields... fields) {
  return Pack(static_cast<uint64_t>(fields)...);
}

Msg Input(const std::string &request) {
  auto input = std::make_shared<Message>(std::vector<int64_t>{int64_t(request.size())},
                                         TensorDataType::DT_UINT8, 8);
  request.copy(static_cast<char *>(input->data), request.size());
  return input;
}

template <class Item>
std::vector<Item> Items(const Msg &message) {
  auto *items = static_cast<Item *>(message->GetTensor()->GetData());
  return {items, items + message->GetTensor()->GetDataSize() / sizeof(Item)};
}

std::shared_ptr<Params> Attributes(const char *role, int64_t port = 0) {
  std::vector<int64_t> outputs(13);
  std::iota(outputs.begin(), outputs.end(), kFirstOutput);
  auto params = std::make_shared<Params>();
  params->attributes = {{"role", AscendString(role)},
                        {"device_index", int64_t{1}},
                        {"output_indices", outputs},
                        {"ip", int64_t{prompt_ip}},
                        {"port", port}};
  return params;
}

struct Udf {
  explicit Udf(const std::shared_ptr<Params> &params) {
    CHECK_EQ(udf->Init(params), FLOW_FUNC_SUCCESS);
  }

  int32_t Call(const std::string &name, const std::shared_ptr<Context> &context,
               const std::vector<Msg> &inputs) {
    return procs.at("_BuiltIn_" + name + "_func")(*udf, context, inputs);
  }

  std::vector<Msg> Ask(const std::string &name, const std::vector<Msg> &inputs,
                       std::shared_ptr<Context> context = std::make_shared<Context>()) {
    CHECK_EQ(Call(name, context, inputs), FLOW_FUNC_SUCCESS);
    std::vector<Msg> answers;
    for (const auto &[index, message] : context->outputs) {
      CHECK_EQ(index, kFirstOutput + kSlots.at(name));
      answers.push_back(message);
    }
    return answers;
  }

  int32_t Status(const std::string &name, const std::vector<Msg> &inputs) {
    const auto answers = Ask(name, inputs);
    const Tensor &tensor = *answers.at(0)->GetTensor();
    CHECK(answers.size() == 1 && tensor.GetShape().empty() &&
          tensor.GetDataType() == TensorDataType::DT_INT32);
    return Items<int32_t>(answers[0])[0];
  }

  int32_t Status(const std::string &name, const std::string &request) {
    return Status(name, {Input(request)});
  }

  Ints Results(const std::string &name, const std::string &request) {
    return Items<int32_t>(Ask(name, {Input(request)}).at(0));
  }

  // Cache 1 has two float16 tensors of three rows of four bytes. Row 0 is request 7.
  std::vector<uint64_t> Allocate(std::shared_ptr<Context> context = std::make_shared<Context>()) {
    const std::string request = Pack(int64_t{1}, false, false, 2, 1, -1, 2) + Words(3, 2) +
                                std::string(30 * 8, 0) + Words(0, 1, 7);
    const Msg answer = Ask("cache_allocate", {Input(request)}, context).at(0);
    CHECK(answer->GetTensor()->GetDataType() == TensorDataType::DT_UINT64);
    return Items<uint64_t>(answer);
  }

  std::unique_ptr<MetaMultiFunc> udf = create_udf();
};

Ints Slots(size_t count, int32_t code) {
  Ints results(count, code);
  results.resize(16);
  return results;
}

// Device 0's addresses lead nowhere, so only a UDF that heeds its device_index links.
std::string LinkRequest(uint32_t operation, uint16_t port, uint32_t count = 1) {
  return Pack(operation, count, kAmple, 0, kDecoder, kPrompt, 2, decoder_ip, uint16_t{}, prompt_ip,
              uint16_t{}, decoder_ip, uint16_t{}, prompt_ip, port);
}

uint16_t FreePort() {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t size = sizeof address;
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(!bind(probe, (sockaddr *)&address, size) &&
        !getsockname(probe, (sockaddr *)&address, &size));
  close(probe);
  return ntohs(address.sin_port);
}

// Trades a value with the other side, which also waits for it.
template <class Value = char>
Value Meet(Value value = {}) {
  CHECK_EQ(write(STDIN_FILENO, &value, sizeof value), sizeof value);
  CHECK_EQ(recv(STDIN_FILENO, &value, sizeof value, MSG_WAITALL), sizeof value);
  return value;
}

std::string PushRequest(uint64_t key_address, uint64_t value_address) {
  return Words(1, 2, 0, kDecoder, kAmple, key_address, value_address, 0) + Pack(0, 0) +
         Words(-1, 0, 0, 2);
}

void PlayPrompt() {
  const uint16_t port = FreePort();
  Udf prompt(Attributes("Prompt", port));
  CHECK_EQ(prompt.Status("initialize", std::vector<Msg>{}), 0);
  Meet(port);

  const auto from = prompt.Allocate();
  CHECK(from.size() == 3 && from[0] == 0 && from[1] % 512 == 0);
  memcpy((void *)from[1], "aaaabbbbcccc", 12);
  memcpy((void *)from[2], "AAAABBBBCCCC", 12);
  CHECK_EQ(prompt.Status("cache_deallocate", Words(1)), 0);
  CHECK_EQ(Message::live, 2);
  const uint64_t key_address = Meet<uint64_t>(), value_address = Meet<uint64_t>();
  CHECK_EQ(prompt.Status("cache_transfer", PushRequest(key_address, value_address)), 0);
  CHECK_EQ(prompt.Status("switch_role", Pack(1, 0, 0)), 24);
  Meet();

  Meet();
  CHECK_EQ(Message::live, 0);  // the pull freed the cache
  // A server unlink gives no local address.
  const std::string pair = Pack(0, uint16_t{}, decoder_ip, uint16_t{});
  CHECK(prompt.Results("cluster_unlink",
                       Pack(2, 1, kAmple, 0, kPrompt, kDecoder, 2) + pair + pair) == Slots(1, 0));
  CHECK_EVENTUALLY(prompt.Status("switch_role", Pack(1, 0, 0)) == 0);  // between two redials
  Meet();
}

void PlayDecoder() {
  Udf decoder(Attributes("Decoder"));
  const auto port = Meet<uint16_t>();
  CHECK(decoder.Results("cluster_update_link", LinkRequest(1, port)) == Slots(1, 0));
  CHECK(decoder.Results("cluster_update_link", LinkRequest(1, port)) == Slots(1, 8));
  CHECK(decoder.Results("cluster_unlink", LinkRequest(0, port)) == Slots(1, 0));
  CHECK(decoder.Results("cluster_update_link", LinkRequest(1, port)) == Slots(1, 0));
  CHECK_EQ(decoder.Status("check_link", Words(kPrompt, kAmple)), 0);
  const auto to = decoder.Allocate();
  CHECK_EQ(to[0], 0);
  Meet(to[1]);
  Meet(to[2]);

  Meet();
  const std::string pull =
      Words(7, kNone, 0, kPrompt, -1, 0, 1, 1, kAmple, 0) + Pack(0, 0, 0, 0, 0) + Words(0, 0);
  CHECK_EQ(decoder.Status("cache_pull", pull), 0);
  CHECK_EQ(decoder.Status("cache_pull", pull), 2);
  CHECK_EQ(decoder.Status("cache_copy", Words(1, 1) + Pack(0, 2) + Words(0, -1) + Pack(0)), 0);
  Meet();

  const auto got = decoder.Ask("cache_get", {Input(Words(1, 1))});
  CHECK(got.size() == 2 && Items<int32_t>(got[0]) == (Ints{0, 1}));
  const Tensor &tensor = *got[1]->GetTensor();
  CHECK((uint64_t)tensor.GetData() == to[2] && tensor.GetDataType() == TensorDataType::DT_FLOAT16);
  CHECK(tensor.GetShape() == (std::vector<int64_t>{3, 2}));
  CHECK_EQ(decoder.Status("cache_deallocate", Words(1)), 0);
  CHECK_EQ(decoder.Status("cache_remove_index", Words(7, kNone, 0)), 0);
  CHECK_EQ(decoder.Status("cache_get", Words(1, 1)), 2);
  CHECK(!memcmp(tensor.GetData(), "CCCCAAAACCCC", 12));
  CHECK_EQ(decoder.Status("cache_transfer", PushRequest(to[1], to[2])), 2);
  Meet();
}

// Each side has only the variables that it is given, and a socket to the other as its input.
void Transfer(const char *ips, std::vector<std::string> prompt, std::vector<std::string> decoder) {
  int ends[2];
  CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
  pid_t children[2];
  for (const int side : {0, 1}) {
    std::vector<std::string> &variables = side ? decoder : prompt;
    variables.push_back("HCCD_STANDIN_NETWORK=flowfunc-" + std::to_string(getpid()));
    std::vector<char *> environment;
    for (std::string &variable : variables) environment.push_back(variable.data());
    environment.push_back(nullptr);
    const char *words[] = {"udf_test", udf_library.c_str(), side ? "decoder" : "prompt", ips, {}};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[side], STDIN_FILENO);
    CHECK_EQ(posix_spawn(&children[side], "/proc/self/exe", &actions, nullptr,
                         const_cast<char **>(words), environment.data()),
             0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[side]);
  }
  for (const pid_t child : children) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
  }
}

// The prompt node is .1, and the decoder .2. The second network is set aside for documentation.
constexpr char kHosts[] = "127.0.0", kDevices[] = "198.51.100";

// Stands for the original peer of a UDF, which has no other fabric.
std::vector<std::string> OnHCCL() {
  return {"PODLINK_FABRIC=hccl", "PODLINK_HCCL_LIBRARY=" + stand_in};
}

void ALibraryThatIsNamedSelectsHCCL() {
  Transfer(kHosts, OnHCCL(), {"PODLINK_HCCL_LIBRARY=" + stand_in});
}

void ALibraryThatLoadsSelectsHCCL() {
  Transfer(kHosts, OnHCCL(), {"LD_LIBRARY_PATH=" + stand_in.substr(0, stand_in.rfind('/'))});
}

void WithoutALibraryDevicesMeetOnThisHost() {
  if (dlopen("libhccd.so", RTLD_LAZY)) {
    puts("skipped, because this host has the vendor's library:");
    return;
  }
  Transfer(kDevices, {}, {});
}

void DevicesMeetAtTheirHosts() {
  const std::string hosts = "PODLINK_DEVICE_HOSTS=198.51.100.1=127.0.0.3,198.51.100.2=127.0.0.4";
  Transfer(kDevices, {"PODLINK_FABRIC=tcp", hosts}, {"PODLINK_FABRIC=tcp", hosts});
}

void TheIdleProcTakesItsSecond() {
  const auto start = std::chrono::steady_clock::now();
  auto context = std::make_shared<Context>();
  CHECK_EQ(Udf(Attributes("Decoder")).Call("cluster_kv_data_sync", context, {}), FLOW_FUNC_SUCCESS);
  CHECK(context->outputs.empty() &&
        std::chrono::steady_clock::now() - start >= std::chrono::milliseconds(900));
}

// The example's report goes to stderr.
void EachFailedEntryIsReported() {
  Udf udf(Attributes("Decoder"));
  FILE *heard = tmpfile();
  const int log = dup(STDERR_FILENO);
  dup2(fileno(heard), STDERR_FILENO);
  udf.Results("cluster_unlink", LinkRequest(0, 1, 2));
  udf.Results("cluster_unlink", LinkRequest(1, 1, 2));
  dup2(log, STDERR_FILENO);
  char text[1024] = "";
  CHECK(pread(fileno(heard), text, sizeof text - 1, 0) > 0);
  CHECK_CONTAINS(text, "entry 0, unlink from cluster 1 at 127.0.0.1:1: there is no such link\n");
  CHECK_CONTAINS(text, "podlink: entry 1: with 2 address pairs");
  CHECK_CONTAINS(text, "podlink: the unlink proc does not link\n");
  close(log);
  fclose(heard);
}

void BadRequestsAreAnswered() {
  Udf udf(Attributes("Mix"));
  auto failed = Input(Words(1)), wide = Input(Words(1));
  static_cast<Message &>(*failed).code = 1;
  static_cast<Message &>(*wide).type = TensorDataType::DT_UINT64;
  const std::vector<std::vector<Msg>> bad = {
      {}, {nullptr}, {failed}, {wide}, {Input("short")}, {Input(Words(1)), Input(Words(1))}};
  for (const auto &[name, slot] : kSlots) {
    for (const auto &inputs : bad) {
      if (slot <= 1) {
        CHECK(Items<int32_t>(udf.Ask(name, inputs).at(0)) == Slots(16, 5));
      } else {
        CHECK_EQ(udf.Status(name, inputs), name == "initialize" ? 0 : 5);
      }
    }
  }
  CHECK(udf.Results("cluster_update_link", LinkRequest(1, 1)) == Slots(1, 5));  // Mix does not link
  CHECK_EQ(udf.Status("switch_role", Pack(1, 0, 0)), 0);
  CHECK(udf.Results("cluster_unlink", LinkRequest(1, 1, 3)) == Slots(3, 5));
  CHECK(udf.Results("cluster_update_link", LinkRequest(1, 1, 17)) == Slots(16, 12));
  CHECK_EQ(udf.Status("cache_allocate", Pack(int64_t{1}, false, false, -1) + std::string(284, 0)),
           5);
}

void AContextWithoutMemory() {
  {
    Udf udf(Attributes("Decoder"));
    for (const bool throws : {false, true}) {
      auto context = std::make_shared<Context>();
      context->allocations_left = 2;  // the answer and one tensor
      context->throws = throws;
      CHECK(udf.Allocate(context) == (std::vector<uint64_t>{14, 0, 0}));
    }
    CHECK_EQ(Message::live, 0);
    CHECK_EQ(udf.Allocate()[0], 0);
    CHECK_EQ(udf.Allocate()[0], 23);

    auto context = std::make_shared<Context>();
    context->allocations_left = 0;
    CHECK_EQ(udf.Call("cache_remove_index", context, {Input(Words(7, kNone, 0))}),
             FLOW_FUNC_FAILED);
    CHECK_EQ(udf.Status("cache_deallocate", Words(1)), 0);
    CHECK_EQ(Message::live, 2);  // what could not be answered was not done
  }
  CHECK_EQ(Message::live, 0);
}

void StartUpAttributes() {
  const auto init_with = [](const char *name, std::any value) {
    auto params = Attributes("Prompt");
    params->attributes[name] = value;
    if (!value.has_value()) params->attributes.erase(name);
    return create_udf()->Init(params);
  };
  for (const char *name : {"role", "device_index", "output_indices", "ip", "port"}) {
    CHECK_EQ(init_with(name, {}), FLOW_FUNC_ERR_ATTR_NOT_EXITS);
    CHECK_EQ(init_with(name, 1.5), FLOW_FUNC_ERR_ATTR_TYPE_MISMATCH);
  }
  CHECK_EQ(init_with("role", AscendString("prompt")), FLOW_FUNC_ERR_PARAM_INVALID);
  CHECK_EQ(init_with("port", int64_t{65536}), FLOW_FUNC_ERR_PARAM_INVALID);
  CHECK_EQ(init_with("ENV_NAMES", Strings{"HCCL_RDMA_TC"}), FLOW_FUNC_ERR_PARAM_INVALID);
  CHECK_EQ(init_with("ENV_VALUES", int64_t{1}), FLOW_FUNC_ERR_ATTR_TYPE_MISMATCH);
  setenv("PODLINK_FABRIC", "unknown", 1);
  CHECK_EQ(create_udf()->Init(Attributes("Decoder")), FLOW_FUNC_FAILED);
  setenv("PODLINK_FABRIC", "tcp", 1);

  auto params = Attributes("Decoder");
  params->attributes.erase("ip");
  params->attributes["output_indices"] = std::vector<int64_t>{0, -1};
  params->attributes["ENV_NAMES"] = Strings{"HCCL_RDMA_TC", "NOT_HCCL_RDMA_TC"};
  params->attributes["ENV_VALUES"] = Strings{"132", "1"};
  Udf udf(params);
  CHECK(getenv("HCCL_RDMA_TC") == std::string("132") && !getenv("NOT_HCCL_RDMA_TC"));
  for (const char *name : {"cluster_unlink", "cache_pull"}) {
    CHECK_EQ(udf.Call(name, std::make_shared<Context>(), {}), FLOW_FUNC_ERR_PARAM_INVALID);
  }
}

bool NeverUnloads(void *library) {
  link_map *map = nullptr;
  CHECK_EQ(dlinfo(library, RTLD_DI_LINKMAP, &map), 0);
  for (const ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag == DT_FLAGS_1) return entry->d_un.d_val & DF_1_NODELETE;
  }
  return false;
}

}  // namespace

int main(int argc, char **argv) {
  CHECK(argc == 3 || argc == 4);
  udf_library = argv[1];
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library) FAIL("%s", dlerror());
  if (argc == 4) {
    prompt_ip = inet_addr((argv[3] + std::string(".1")).c_str());
    decoder_ip = inet_addr((argv[3] + std::string(".2")).c_str());
    argv[2] == std::string("prompt") ? PlayPrompt() : PlayDecoder();
    return 0;
  }
  stand_in = argv[2];
  setenv("PODLINK_FABRIC", "tcp", 1);
  CHECK_EQ(procs.size(), 13);
  CHECK(NeverUnloads(library));
  RUN(ALibraryThatIsNamedSelectsHCCL);
  RUN(ALibraryThatLoadsSelectsHCCL);
  RUN(WithoutALibraryDevicesMeetOnThisHost);
  RUN(DevicesMeetAtTheirHosts);
  RUN(TheIdleProcTakesItsSecond);
  RUN(EachFailedEntryIsReported);
  RUN(BadRequestsAreAnswered);
  RUN(AContextWithoutMemory);
  RUN(StartUpAttributes);
  return dlclose(library);
}
