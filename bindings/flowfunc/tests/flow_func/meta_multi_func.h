// The names of CANN's FlowFunc interface that podlink uses, declared by us for the tests. They
// match the vendor's in source only: a UDF for a real executor needs the real headers.
#ifndef PODLINK_TESTS_META_MULTI_FUNC_H
#define PODLINK_TESTS_META_MULTI_FUNC_H

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace FlowFunc {

constexpr int32_t FLOW_FUNC_SUCCESS = 0;
constexpr int32_t FLOW_FUNC_FAILED = 564000;
constexpr int32_t FLOW_FUNC_ERR_PARAM_INVALID = 164000;
constexpr int32_t FLOW_FUNC_ERR_ATTR_NOT_EXITS = 164001;
constexpr int32_t FLOW_FUNC_ERR_ATTR_TYPE_MISMATCH = 164002;

enum class TensorDataType { DT_FLOAT16 = 1, DT_INT32 = 3, DT_UINT8 = 4, DT_UINT64 = 10 };

class AscendString {
 public:
  AscendString() = default;
  AscendString(const char *text) : text_(text) {}
  const char *GetString() const { return text_.c_str(); }

 private:
  std::string text_;
};

class Tensor {
 public:
  virtual ~Tensor() = default;
  virtual void *GetData() const = 0;
  virtual uint64_t GetDataSize() const = 0;
  virtual const std::vector<int64_t> &GetShape() const = 0;
  virtual TensorDataType GetDataType() const = 0;
};

class FlowMsg {
 public:
  virtual ~FlowMsg() = default;
  virtual int32_t GetRetCode() const = 0;
  virtual Tensor *GetTensor() const = 0;
};

class MetaParams {
 public:
  virtual ~MetaParams() = default;
  virtual int32_t GetAttr(const char *name, int64_t &value) const = 0;
  virtual int32_t GetAttr(const char *name, AscendString &value) const = 0;
  virtual int32_t GetAttr(const char *name, std::vector<int64_t> &value) const = 0;
  virtual int32_t GetAttr(const char *name, std::vector<AscendString> &value) const = 0;
};

class MetaRunContext {
 public:
  virtual ~MetaRunContext() = default;
  virtual std::shared_ptr<FlowMsg> AllocTensorMsg(const std::vector<int64_t> &shape,
                                                  TensorDataType type) = 0;
  virtual std::shared_ptr<FlowMsg> AllocTensorMsgWithAlign(const std::vector<int64_t> &shape,
                                                           TensorDataType type, uint32_t align) = 0;
  virtual int32_t SetOutput(uint32_t index, std::shared_ptr<FlowMsg> message) = 0;
};

class MetaMultiFunc {
 public:
  virtual ~MetaMultiFunc() = default;
  virtual int32_t Init(const std::shared_ptr<MetaParams> &params) = 0;
};

using ProcOf = std::function<int32_t(MetaMultiFunc &, const std::shared_ptr<MetaRunContext> &,
                                     const std::vector<std::shared_ptr<FlowMsg>> &)>;

// The executor defines it. A std::string crosses, so the two must agree on their ABI.
void RegisterMultiFunc(const std::string &name,
                       std::function<std::unique_ptr<MetaMultiFunc>()> create, ProcOf proc);

template <class Udf>
struct FlowFuncRegistrar {
  FlowFuncRegistrar &RegProcFunc(
      const char *name, std::function<int32_t(Udf *, const std::shared_ptr<MetaRunContext> &,
                                              const std::vector<std::shared_ptr<FlowMsg>> &)>
                            method) {
    RegisterMultiFunc(
        name, [] { return std::make_unique<Udf>(); },
        [method](MetaMultiFunc &udf, const auto &context, const auto &inputs) {
          return method(static_cast<Udf *>(&udf), context, inputs);
        });
    return *this;
  }
};

}  // namespace FlowFunc

#define FLOW_FUNC_REGISTRAR(Udf) \
  static auto registrar_of_##Udf __attribute__((unused)) = FlowFunc::FlowFuncRegistrar<Udf>()

#endif
