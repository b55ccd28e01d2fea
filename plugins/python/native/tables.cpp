#include <algorithm>

#include "parts.hpp"
#include "sparse_casts.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;
using namespace sparse;

void define_options(nb::module_& module) {
  nb::enum_<Initializer::Kind>(module, "Distribution")
      .value("normal", Initializer::Kind::Normal)
      .value("truncated_normal", Initializer::Kind::TruncatedNormal)
      .value("uniform", Initializer::Kind::Uniform);
  nb::enum_<Optimizer::Kind>(module, "Method")
      .value("none", Optimizer::Kind::None)
      .value("sgd", Optimizer::Kind::Sgd)
      .value("adagrad", Optimizer::Kind::Adagrad)
      .value("rowwise_adagrad", Optimizer::Kind::RowwiseAdagrad)
      .value("adam", Optimizer::Kind::Adam)
      .value("ftrl", Optimizer::Kind::Ftrl)
      .value("momentum", Optimizer::Kind::Momentum)
      .value("nesterov", Optimizer::Kind::Nesterov)
      .value("adamax", Optimizer::Kind::Adamax)
      .value("adadelta", Optimizer::Kind::Adadelta);
  nb::enum_<DType>(module, "Format")
      .value("float32", DType::Float32)
      .value("bfloat16", DType::BFloat16)
      .value("float16", DType::Float16)
      .value("int8", DType::Int8);
  nb::enum_<Retention::Eviction>(module, "Eviction")
      .value("lru", Retention::Eviction::LeastRecent)
      .value("lfu", Retention::Eviction::LeastFrequent);
  nb::enum_<Pooling>(module, "Pooling")
      .value("none", Pooling::None)
      .value("sum", Pooling::Sum)
      .value("mean", Pooling::Mean)
      .value("sqrtn", Pooling::SqrtN);
  define_struct<Initializer, Initializer::Kind, double, double>(module, "Initializer", "kind",
                                                                "center", "spread");
  nb::class_<Optimizer>(module, "Optimizer")
      .def(nb::init<>())
      .def_rw("kind", &Optimizer::kind)
      .def_rw("epsilon", &Optimizer::epsilon)
      .def_rw("initial_accumulator", &Optimizer::initial_accumulator)
      .def_rw("beta1", &Optimizer::beta1)
      .def_rw("beta2", &Optimizer::beta2)
      .def_rw("weight_decay", &Optimizer::weight_decay)
      .def_rw("l1", &Optimizer::l1)
      .def_rw("l2", &Optimizer::l2)
      .def_rw("l2_shrinkage", &Optimizer::l2_shrinkage)
      .def_rw("beta", &Optimizer::beta);
  nb::class_<WholeTable>(module, "WholeTable")
      .def_ro("values", &WholeTable::values)
      .def_ro("keys", &WholeTable::keys)
      .def_ro("scales", &WholeTable::scales);
  define_struct<Retention, std::int64_t, std::int64_t, Retention::Eviction, std::int64_t>(
      module, "Retention", "admit_after", "capacity", "eviction", "expire_after");
  define_struct<GradientOptions, bool, double, bool, double>(module, "GradientOptions", "wanted",
                                                             "scale", "kept", "carry");
  define_struct<Rows, Tensor, Tensor>(module, "Rows", "keys", "values")
      .def_ro("keys", &Rows::keys)
      .def_ro("values", &Rows::values);
  define_struct<Step, Table, double, double, bool>(module, "Step", "table", "rate", "scale",
                                                   "skipped")
      .def_ro("table", &Step::table, nb::rv_policy::copy)
      .def_ro("rate", &Step::rate)
      .def_ro("scale", &Step::scale)
      .def_ro("skipped", &Step::skipped);
}

Table create(std::string name, std::optional<std::int64_t> rows, std::int64_t width,
             std::string_view placement, std::uint64_t seed, Initializer initializer,
             Optimizer optimizer, Retention retention, std::optional<std::int64_t> padding,
             bool external, DType dtype) {
  return context().create({std::move(name), rows, width, Placement::parse(placement), seed,
                           initializer, optimizer, retention, padding, external, dtype});
}

void define_table(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Table>(module, "Table")
      .def_prop_ro("name", [](const Table& table) { return table.options().name; })
      .def_prop_ro("placement", [](const Table& table) { return table.options().placement.text(); })
      .def_prop_ro("id", &Table::id)
      .def_prop_ro("first_id", &Table::first_id)
      .def_prop_ro("id_stride", &Table::id_stride)
      .def("steps", &Table::steps, kWaits)
      .def("local_size", &Table::local_size, kWaits)
      .def("initialize", &Table::initialize, "shard"_a, kWaits)
      .def("set_optimizer", &Table::set_optimizer, "optimizer"_a, kWaits)
      .def("local_rows", &Table::local_rows, "array"_a = "weight", kWaits)
      .def("local_rows_since", &Table::local_rows_since, "time"_a, kWaits)
      .def("local_array", &Table::local_array, "name"_a, kWaits)
      .def("state_names", &Table::state_names, kWaits)
      .def("replace", &Table::replace, "rows"_a, kWaits)
      .def("count_load", &Table::count_load, kWaits)
      .def("set_fill_checksum", &Table::set_fill_checksum, "checksum"_a, kWaits)
      .def("assign", &Table::assign, "rows"_a, "array"_a = "weight", kWaits);
  module.def("create", create, "name"_a, "rows"_a.none(), "width"_a, "placement"_a, "seed"_a,
             "initializer"_a, "optimizer"_a, "retention"_a, "padding"_a.none(), "external"_a,
             "dtype"_a, kWaits);
  module.def(
      "keys_of",
      [](const std::vector<std::string_view>& texts) {
        const auto keys = std::make_shared<std::vector<std::int64_t>>(texts.size());
        std::ranges::transform(texts, keys->begin(), key_of);
        return Tensor{keys->data(), DType::Int64, {std::ssize(texts)}, {}, keys};
      },
      "texts"_a);
}

void define_lookups(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Feature>(module, "Feature")
      .def(
          "__init__",
          [](Feature* self, Table table, Tensor ids, Pooling pooling,
             const std::optional<Tensor>& offsets, std::optional<Tensor> weights, bool training) {
            new (self) Feature{std::move(table),           std::move(ids),     pooling,
                               offsets.value_or(Tensor()), std::move(weights), training};
          },
          "table"_a, "ids"_a, "pooling"_a, "offsets"_a.none(), "weights"_a.none(), "training"_a);
  nb::class_<Backward>(module, "Backward")
      .def("weight_gradients", &Backward::weight_gradients)
      .def("reached", &Backward::reached)
      .def("finish", &Backward::finish, kWaits);
  nb::class_<Lookup>(module, "Lookup")
      .def("wanted", &Lookup::wanted, kWaits)
      .def("finish", &Lookup::finish, "external_rows"_a, kWaits)
      .def("backward", &Lookup::backward, "gradients"_a, "options"_a, kWaits);
  module.def(
      "lookup",
      [](const std::vector<Feature>& features, int compression) {
        return context().lookup(features, static_cast<Compression>(compression));
      },
      "features"_a, "compression"_a, kWaits);
}

/// A method of the running engine's context.
template <class Result, class... Arguments>
auto of_context(Result (Context::*method)(Arguments...) const) {
  return [method](Arguments... arguments) { return (context().*method)(arguments...); };
}

}  // namespace

void define_tables(nb::module_& module) {
  using namespace nb::literals;
  define_table(module);
  define_options(module);
  define_lookups(module);
  define_struct<Shards, decltype(Shards::read), decltype(Shards::add_gradient),
                decltype(Shards::squared_norm), decltype(Shards::step)>(
      module, "Shards", "read", "add_gradient", "squared_norm", "step");
  module.def("has_had_tables", of_context(&Context::has_had_tables), kWaits);
  module.def("plan", of_context(&Context::plan), "tables"_a, kWaits);
  module.def("squared_norms", of_context(&Context::squared_norms), "tables"_a, "external"_a,
             kWaits);
  module.def("step", of_context(&Context::step), "steps"_a, kWaits);
  module.def("serve", of_context(&Context::serve), "shards"_a, kWaits);
  module.def(
      "gather",
      [](const Table& table, const std::optional<Tensor>& shard) {
        return context().gather(table, shard.value_or(Tensor()));
      },
      "table"_a, "shard"_a.none(), kWaits);
  module.def(
      "gather_as",
      [](const Table& table, const std::optional<Tensor>& shard, DType dtype,
         std::optional<int> root) {
        return context().gather_as(table, {dtype, root}, shard.value_or(Tensor()));
      },
      "table"_a, "shard"_a.none(), "dtype"_a, "root"_a.none(), kWaits);
}

}  // namespace roundel::python
