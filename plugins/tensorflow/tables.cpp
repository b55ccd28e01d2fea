#include "tables.hpp"

#include <map>

#include <boost/json.hpp>

#include "pending_op.hpp"
#include "resource_handle.hpp"
#include "roundel/sparse.hpp"

namespace roundel::tensorflow {
namespace {

namespace json = boost::json;

/// One run of the op. It reads the inputs and sets the outputs in order.
class Call {
 public:
  explicit Call(Context* context) : context_(context) {
    const std::span<const char> text = take_reference().elements<char>();
    request_ = json::parse({text.data(), text.size()});
  }

  template <class T>
  [[nodiscard]] T field(std::string_view name) const {
    return json::value_to<T>(request_.at(name));
  }
  [[nodiscard]] std::vector<sparse::Table> tables() const {
    std::vector<sparse::Table> tables;
    for (const std::uint64_t id : field<std::vector<std::uint64_t>>("tables")) {
      tables.push_back(sparse::context().find(id));
    }
    return tables;
  }

  /// The result is valid as long as this object.
  roundel::Tensor take() {
    const roundel_tensor view = take_reference().view();
    return {view.data, static_cast<DType>(view.dtype), {view.shape, view.shape + view.ndim}};
  }
  double take_number() { return take_reference().elements<double>().front(); }
  template <class T>
  T take_object() {
    return std::any_cast<T>(object_of(take_reference()));
  }

  void give(const roundel::Tensor& tensor) {
    const roundel_tensor view{tensor.data,
                              tensor.shape.data(),
                              static_cast<std::int32_t>(tensor.shape.size()),
                              static_cast<std::int32_t>(tensor.dtype),
                              ROUNDEL_CPU,
                              0};
    TensorRef::sharing(view, tensor.owner).make_output(context_, outputs_++);
  }
  void give_number(double number) {
    const auto owner = std::make_shared<double>(number);
    give({owner.get(), DType::Float64, {}, {}, owner});
  }
  void give_object(std::any object) {
    make_resource_handle(std::move(object)).make_output(context_, outputs_++);
  }

 private:
  const TensorRef& take_reference() {
    return inputs_.emplace_back(TensorRef::to_input(context_, static_cast<int>(inputs_.size())));
  }

  Context* context_;
  std::vector<TensorRef> inputs_;
  int outputs_ = 0;
  json::value request_;
};

void route(Call& call) {
  const auto poolings = call.field<std::vector<int>>("poolings");
  const auto weighted = call.field<std::vector<bool>>("weighted");
  const bool training = call.take_number() != 0;
  std::vector<sparse::Feature> features;
  for (const sparse::Table& table : call.tables()) {
    const std::size_t index = features.size();
    const auto pooling = static_cast<sparse::Pooling>(poolings.at(index));
    sparse::Feature& feature = features.emplace_back(sparse::Feature{table, call.take(), pooling});
    if (pooling != sparse::Pooling::None) feature.offsets = call.take();
    if (weighted.at(index)) feature.weights = call.take();
    feature.training = training;
  }
  const sparse::Lookup lookup =
      sparse::context().lookup(features, static_cast<Compression>(call.field<int>("compression")));
  call.give_object(lookup);
  for (const roundel::Tensor& positions : lookup.wanted()) call.give(positions);
}

void finish(Call& call) {
  const auto lookup = call.take_object<sparse::Lookup>();
  std::vector<roundel::Tensor> rows;
  for (const sparse::Table& table : lookup.tables()) {
    if (table.options().external) rows.push_back(call.take());
  }
  for (const roundel::Tensor& output : lookup.finish(rows)) call.give(output);
}

void send_gradients(Call& call) {
  const auto lookup = call.take_object<sparse::Lookup>();
  std::vector<std::optional<roundel::Tensor>> gradients;
  for (const bool is_given : call.field<std::vector<bool>>("given")) {
    gradients.push_back(is_given ? std::optional(call.take()) : std::nullopt);
  }
  const std::vector<sparse::GradientOptions> options(lookup.tables().size(), {.kept = false});
  const sparse::Backward backward = lookup.backward(gradients, options);
  call.give_object(backward);
  for (const roundel::Tensor& gradient : backward.weight_gradients()) call.give(gradient);
}

void receive_gradients(Call& call) {
  for (const auto& gradient : call.take_object<sparse::Backward>().finish()) {
    call.give(gradient->keys);
    call.give(gradient->values);
  }
}

void add_gradients(Call& call) {
  for (const sparse::Table& table : call.tables()) {
    const sparse::Rows rows{call.take(), call.take()};
    table.add_gradient(rows, call.take_number());
  }
}

void measure(Call& call) {
  const std::vector<sparse::Table> tables = call.tables();
  std::vector<double> external;
  for (const sparse::Table& table : tables) {
    if (table.options().external) external.push_back(call.take_number());
  }
  for (const double sum : sparse::context().squared_norms(tables, external)) call.give_number(sum);
}

void step(Call& call) {
  const bool skipped = call.take_number() != 0;
  std::vector<sparse::Step> steps;
  for (const sparse::Table& table : call.tables()) {
    steps.push_back({table, call.take_number(), call.take_number(), skipped});
  }
  sparse::context().step(steps);
}

void read(Call& call) {
  const bool training = call.take_number() != 0;
  call.give(call.tables().at(0).read(call.take(), training));
}

void count_steps(Call& call) {
  for (const sparse::Table& table : call.tables()) {
    call.give_number(static_cast<double>(table.steps()));
  }
}

}  // namespace

void act_on_tables(Context* context) {
  static const auto& actions =
      *new std::map<std::string, void (*)(Call&)>{{"route", route},
                                                  {"finish", finish},
                                                  {"send_gradients", send_gradients},
                                                  {"receive_gradients", receive_gradients},
                                                  {"add_gradients", add_gradients},
                                                  {"measure", measure},
                                                  {"step", step},
                                                  {"read", read},
                                                  {"count_steps", count_steps}};
  try {
    Call call(context);
    actions.at(call.field<std::string>("action"))(call);
  } catch (const Error& error) {
    throw Failure(code_for(static_cast<roundel_status>(error.code())), error.what());
  }
}

}  // namespace roundel::tensorflow
