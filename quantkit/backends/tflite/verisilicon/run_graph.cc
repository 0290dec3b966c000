// Run a graph on VeriSilicon's NPU, through TIM-VX. program.py writes its files.
//
// In the current folder, graph.txt has a line for each tensor and each operation, and
// constants.bin the constants' bytes. inputs.bin has all inputs of one sample after another, and
// outputs.bin is written in the same way. As everywhere in TIM-VX, the innermost axis comes first.

#include <fstream>
#include <functional>
#include <iostream>
#include <list>
#include <map>

#include "tim/vx/context.h"
#include "tim/vx/graph.h"
#include "tim/vx/ops.h"
#include "tim/vx/tensor.h"

using namespace tim::vx;
using Tensors = std::vector<std::shared_ptr<Tensor>>;
using Pair = std::array<uint32_t, 2>;
using Pads = std::array<uint32_t, 4>;
using Signed = std::vector<int32_t>;

// The numbers of an operation, in the order of its constructor.
struct Numbers {
  std::vector<double> all;
  double operator[](size_t at) const { return all.at(at); }
  uint32_t whole(size_t at) const { return all.at(at); }
  Pair pair(size_t at) const { return {whole(at), whole(at + 1)}; }
  Pads pads(size_t at) const { return {whole(at), whole(at + 1), whole(at + 2), whole(at + 3)}; }
  // One of `count` lists of equal length, which begin at `start`.
  template <typename List>
  List list(size_t index = 0, size_t count = 1, size_t start = 0) const {
    size_t size = (all.size() - start) / count;
    auto first = all.begin() + start + index * size;
    return List(first, first + size);
  }
};

using Maker = std::function<std::shared_ptr<Operation>(Graph&, const Numbers&)>;
#define OPERATION(name, ...) \
  {#name, [](Graph& graph, const Numbers& n) { return graph.CreateOperation<ops::name>(__VA_ARGS__); }}

const std::map<std::string, Maker> OPERATIONS = {
    OPERATION(Conv2d, n.pads(0), n.pair(4), n.pair(6), int32_t(n[8])),
    OPERATION(GroupedConv2d, n.pads(0), n.pair(4), n.pair(6), int32_t(n[8])),
    OPERATION(DeConv2d, int32_t(n[10]), PadType::AUTO, n.pair(6), n.pair(4), n.pair(8), n.pads(0)),
    OPERATION(Pool2d, n[8] ? PoolType::AVG_ANDROID : PoolType::MAX, n.pads(0), n.pair(6), n.pair(4)),
    OPERATION(FullyConnected, 0u, n.whole(0)),
    OPERATION(Resize, ResizeType(n.whole(0)), 0.f, bool(n[1]), bool(n[2]), int(n[3]), int(n[4])),
    OPERATION(DepthToSpace, int(n[0])),
    OPERATION(SpaceToDepth, n.list<Signed>()),
    OPERATION(Concat, n.whole(0), int(n[1])),
    OPERATION(Reshape, n.list<ShapeType>()),
    OPERATION(Transpose, n.list<ShapeType>()),
    OPERATION(Tile, n.list<Signed>()),
    OPERATION(Gather, int(n[0])),
    OPERATION(Pad, n.list<ShapeType>(0, 2, 1), n.list<ShapeType>(1, 2, 1), 0,
              ops::Pad::pad_mode_type(n.whole(0))),
    OPERATION(StridedSlice, n.list<Signed>(0, 3, 1), n.list<Signed>(1, 3, 1),
              n.list<Signed>(2, 3, 1), 0, int32_t(n[0]), 0),
    OPERATION(ReduceMean, n.list<Signed>(0, 1, 1), bool(n[0])),
    OPERATION(ReduceSum, n.list<Signed>(0, 1, 1), bool(n[0])),
    OPERATION(ReduceMax, n.list<Signed>(0, 1, 1), bool(n[0])),
    OPERATION(ReduceMin, n.list<Signed>(0, 1, 1), bool(n[0])),
    OPERATION(ArgMax, int32_t(n[0])),
    OPERATION(ArgMin, int32_t(n[0])),
    OPERATION(Softmax, 1.f, int32_t(n[0])),
    OPERATION(LogSoftmax, int32_t(n[0])),
    OPERATION(Prelu, int(n[0])),
    OPERATION(LeakyRelu, float(n[0])),
    OPERATION(Gelu, bool(n[0])),
    OPERATION(Abs), OPERATION(Elu), OPERATION(HardSwish), OPERATION(Relu), OPERATION(Relu6),
    OPERATION(Sigmoid), OPERATION(Tanh), OPERATION(Exp), OPERATION(Log), OPERATION(Sqrt),
    OPERATION(Rsqrt), OPERATION(Add), OPERATION(Sub), OPERATION(Multiply), OPERATION(Div),
    OPERATION(Maximum), OPERATION(Minimum), OPERATION(Matmul), OPERATION(DataConvert),
    OPERATION(Cast),
};
const std::map<std::string, DataType> TYPES = {
    {"uint8", DataType::UINT8}, {"int8", DataType::INT8},       {"int32", DataType::INT32},
    {"bool", DataType::BOOL8},  {"float32", DataType::FLOAT32},
};
const std::map<std::string, TensorAttribute> ROLES = {
    {"input", INPUT}, {"output", OUTPUT}, {"constant", CONSTANT}, {"inner", TRANSIENT}};

// A list is its length, and then its items.
template <typename Item>
std::vector<Item> read_list(std::istream& text) {
  size_t size;
  text >> size;
  std::vector<Item> items(size);
  for (Item& item : items) text >> item;
  return items;
}

Tensors read_tensors(std::istream& text, const Tensors& all) {
  Tensors chosen;
  for (size_t number : read_list<size_t>(text)) chosen.push_back(all.at(number));
  return chosen;
}

std::vector<char> read_bytes(std::istream& file, const TensorSpec& spec) {
  std::vector<char> bytes(spec.GetByteSize());
  file.read(bytes.data(), bytes.size());
  return bytes;
}

int fail(const char* reason) {
  std::cerr << reason << "\n";
  return 1;
}

int main() {
  std::ifstream text("graph.txt"), constants("constants.bin"), samples("inputs.bin");
  std::ofstream results("outputs.bin");
  auto context = Context::Create();
  auto graph = context->CreateGraph();
  std::list<std::vector<char>> kept;  // TIM-VX reads the constants only when it compiles.
  Tensors tensors, inputs, outputs;
  for (std::string word; text >> word;) {
    if (ROLES.count(word)) {
      std::string type;
      float scale;
      int32_t zero_point;
      text >> type >> scale >> zero_point;
      TensorSpec spec(TYPES.at(type), read_list<uint32_t>(text), ROLES.at(word));
      if (scale) spec.quantization_ = Quantization(QuantType::ASYMMETRIC, scale, zero_point);
      if (word == "constant") kept.push_back(read_bytes(constants, spec));
      tensors.push_back(graph->CreateTensor(spec, word == "constant" ? kept.back().data() : nullptr));
    } else if (word == "ports") {
      inputs = read_tensors(text, tensors);
      outputs = read_tensors(text, tensors);
    } else {
      auto operation = OPERATIONS.at(word)(*graph, Numbers{read_list<double>(text)});
      operation->BindInputs(read_tensors(text, tensors));
      operation->BindOutputs(read_tensors(text, tensors));
    }
  }
  if (!graph->Compile()) return fail("The driver cannot compile the graph.");
  while (samples.peek() != EOF) {
    for (auto& input : inputs) input->CopyDataToTensor(read_bytes(samples, input->GetSpec()).data());
    if (!graph->Run()) return fail("The driver cannot run the graph.");
    for (auto& output : outputs) {
      std::vector<char> bytes(output->GetSpec().GetByteSize());
      output->CopyDataFromTensor(bytes.data());
      results.write(bytes.data(), bytes.size());
    }
  }
}
