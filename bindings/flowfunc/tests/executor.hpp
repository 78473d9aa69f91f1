// Plays CANN's executor: it keeps the procs that a UDF registers, and gives them their context.
#ifndef PODLINK_TESTS_EXECUTOR_HPP
#define PODLINK_TESTS_EXECUTOR_HPP

#include <any>
#include <atomic>
#include <map>
#include <new>

#include "check.h"
#include "flow_func/meta_multi_func.h"

using namespace FlowFunc;
using Msg = std::shared_ptr<FlowMsg>;

struct Message : FlowMsg, Tensor {
  Message(std::vector<int64_t> shape, TensorDataType type, size_t align)
      : shape(std::move(shape)), type(type) {
    bytes = std::map<int, size_t>{{1, 2}, {3, 4}, {4, 1}, {10, 8}}.at(static_cast<int>(type));
    for (int64_t n : this->shape) bytes *= n;
    CHECK(posix_memalign(&data, align, bytes) == 0);
    memset(data, 0xee, bytes);
    live++;
  }
  ~Message() override {
    free(data);
    live--;
  }
  int32_t GetRetCode() const override { return code; }
  Tensor *GetTensor() const override { return const_cast<Message *>(this); }
  void *GetData() const override { return data; }
  uint64_t GetDataSize() const override { return bytes; }
  const std::vector<int64_t> &GetShape() const override { return shape; }
  TensorDataType GetDataType() const override { return type; }

  static inline std::atomic<int> live;
  std::vector<int64_t> shape;
  TensorDataType type;
  void *data = nullptr;
  size_t bytes;
  int32_t code = 0;
};

struct Params : MetaParams {
  template <class Value>
  int32_t Get(const char *name, Value &value) const {
    if (!attributes.count(name)) return FLOW_FUNC_ERR_ATTR_NOT_EXITS;
    const Value *found = std::any_cast<Value>(&attributes.at(name));
    if (found) value = *found;
    return found ? FLOW_FUNC_SUCCESS : FLOW_FUNC_ERR_ATTR_TYPE_MISMATCH;
  }
  int32_t GetAttr(const char *name, int64_t &value) const override { return Get(name, value); }
  int32_t GetAttr(const char *name, AscendString &value) const override { return Get(name, value); }
  int32_t GetAttr(const char *name, std::vector<int64_t> &value) const override {
    return Get(name, value);
  }
  int32_t GetAttr(const char *name, std::vector<AscendString> &value) const override {
    return Get(name, value);
  }

  std::map<std::string, std::any> attributes;
};

struct Context : MetaRunContext {
  Msg AllocTensorMsg(const std::vector<int64_t> &shape, TensorDataType type) override {
    return AllocTensorMsgWithAlign(shape, type, 8);
  }
  Msg AllocTensorMsgWithAlign(const std::vector<int64_t> &shape, TensorDataType type,
                              uint32_t align) override {
    if (allocations_left-- > 0) return std::make_shared<Message>(shape, type, align);
    if (throws) throw std::bad_alloc();
    return nullptr;
  }
  int32_t SetOutput(uint32_t index, Msg message) override {
    outputs.emplace_back(index, message);
    return FLOW_FUNC_SUCCESS;
  }

  int allocations_left = 1000;
  bool throws = false;
  std::vector<std::pair<uint32_t, Msg>> outputs;
};

inline std::map<std::string, ProcOf> procs;
inline std::function<std::unique_ptr<MetaMultiFunc>()> create_udf;

void FlowFunc::RegisterMultiFunc(const std::string &name,
                                 std::function<std::unique_ptr<MetaMultiFunc>()> create,
                                 ProcOf proc) {
  create_udf = std::move(create);
  procs[name] = std::move(proc);
}

#endif
