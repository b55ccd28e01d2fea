#include <cmath>

#include "support/job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

std::string all_but_last(int size) {
  if (size == 2) return "rank 0";
  return size == 3 ? "ranks 0, 1" : "ranks 0-" + std::to_string(size - 2);
}

void expect_usable(const Engine& engine, const std::string& name) {
  const Work work = engine.allreduce(make_tensor(DType::Int32, {3}, 1), {name, ReduceOp::Sum});
  EXPECT_TRUE(holds(work.wait(), engine.size()));
}

struct Disagreement {
  std::string subject;
  std::string usual;
  std::string odd;
  std::function<Work(const Engine&, Tensor, bool odd)> submit;
};

std::vector<Disagreement> disagreements() {
  using E = const Engine&;
  const auto reshaped = [](Tensor tensor, bool odd) {
    if (odd) tensor.shape = {3, 2};
    return tensor;
  };
  return {
      {"allreduce 'w': shape", "[2, 3]", "[3, 2]",
       [=](E e, const Tensor& t, bool odd) { return e.allreduce(reshaped(t, odd), {"w"}); }},
      {"broadcast 'w': shape", "[2, 3]", "[3, 2]",
       [=](E e, const Tensor& t, bool odd) { return e.broadcast(reshaped(t, odd), {"w"}); }},
      {"allgather 'w': shape", "[*, 3]", "[*, 2]",
       [=](E e, const Tensor& t, bool odd) { return e.allgather(reshaped(t, odd), {"w"}); }},
      {"allreduce 'w': dtype", "float32", "int32",
       [](E e, Tensor t, bool odd) {
         if (odd) t.dtype = DType::Int32;
         return e.allreduce(t, {"w"});
       }},
      {"allreduce 'w': op", "Sum", "Max",
       [](E e, const Tensor& t, bool odd) {
         return e.allreduce(t, {"w", odd ? ReduceOp::Max : ReduceOp::Sum});
       }},
      {"allreduce 'w': prescale", "1", "0.5",
       [](E e, const Tensor& t, bool odd) {
         return e.allreduce(t, {.name = "w", .prescale = odd ? 0.5 : 1.0});
       }},
      {"allreduce 'w': compression", "none", "bf16",
       [](E e, const Tensor& t, bool odd) {
         return e.allreduce(
             t, {.name = "w", .compression = odd ? Compression::BFloat16 : Compression::None});
       }},
      {"reducescatter 'w': shape", "[2, 3]", "[3, 2]",
       [=](E e, const Tensor& t, bool odd) { return e.reducescatter(reshaped(t, odd), {"w"}); }},
      {"alltoall 'w': shape", "[*, 3]", "[*, 2]",
       [=](E e, const Tensor& t, bool odd) {
         std::vector<std::int64_t> splits(e.size());
         splits[0] = odd ? 3 : 2;
         return e.alltoall(reshaped(t, odd), {"w", splits});
       }},
      {"allreduce 'w': number of tensors", "1", "0",
       [](E e, const Tensor& t, bool odd) {
         return e.grouped_allreduce(std::vector(odd ? 0 : 1, t), {}, {"w"});
       }},
      {"allreduce 'w': shape of tensor 1", "[1]", "[2]",
       [](E e, const Tensor& t, bool odd) {
         return e.grouped_allreduce({t, make_tensor(DType::Int8, {odd ? 2 : 1}, 0)}, {}, {"w"});
       }},
      {"broadcast 'w': root", "0", "1",
       [](E e, const Tensor& t, bool odd) { return e.broadcast(t, {"w", odd ? 1 : 0}); }},
      {"operation 'w': collective", "allreduce", "allgather",
       [](E e, const Tensor& t, bool odd) {
         return odd ? e.allgather(t, {"w"}) : e.allreduce(t, {"w"});
       }},
  };
}

TEST_P(Conformance, TellsAllRanksOfADisagreementAndCarriesOn) {
  run([](const Engine& engine) {
    const int last = engine.size() - 1;
    for (const auto& [subject, usual, odd, submit] : disagreements()) {
      const Tensor tensor = make_tensor(DType::Float32, {2, 3}, engine.rank());
      const Work bystander = engine.allreduce(make_tensor(DType::Float32, {2}, 4), {"bystander"});
      const Work work = submit(engine, tensor, last > 0 && engine.rank() == last);
      const std::string message = (testing::Message() << "Mismatched " << subject << " is " << usual
                                                      << " on " << all_but_last(engine.size())
                                                      << " but " << odd << " on rank " << last)
                                      .GetString();
      if (last > 0) {
        EXPECT_THAT([&] { work.wait(); }, throws(ErrorCode::Mismatch, message));
      } else {
        EXPECT_NO_THROW(work.wait());
      }
      EXPECT_TRUE(holds(tensor, engine.rank()));
      EXPECT_TRUE(holds(bystander.wait(), 4));
      expect_usable(engine, "w");
    }
  });
}

TEST_P(Conformance, RefusesANameInFlight) {
  run([](const Engine& engine) {
    // The other ranks hold back, so that the first operation cannot have ended.
    if (engine.rank() != 0 || engine.size() == 1) {
      engine.barrier().wait();
      return expect_usable(engine, "twice");
    }
    const Work first =
        engine.allreduce(make_tensor(DType::Int32, {3}, 1), {"twice", ReduceOp::Sum});
    EXPECT_THAT([&] { return engine.allreduce(make_tensor(DType::Int32, {3}, 9), {"twice"}); },
                throws(ErrorCode::DuplicateName, "allreduce 'twice' is already in flight"));
    engine.barrier().wait();
    EXPECT_TRUE(holds(first.wait(), engine.size()));
  });
}

TEST_P(Conformance, RefusesBadArgumentsAtOnce) {
  run([](const Engine& engine) {
    const Tensor good = make_tensor(DType::Float32, {4}, 1);
    const auto refused = [](const std::string& text, const std::function<Work()>& call) {
      EXPECT_THAT(call, throws(ErrorCode::InvalidArgument, text));
    };
    const auto refused_tensor = [&](const std::string& text, const Tensor& tensor) {
      refused("allreduce 'w': " + text, [&] { return engine.allreduce(tensor, {"w"}); });
    };
    // Only one rank errs, which must not put the ranks' unnamed operations out of step.
    if (engine.rank() == 0) {
      refused("broadcast 'w': root -1", [&] { return engine.broadcast(good, {"w", -1}); });
      refused("is not a rank", [&] { return engine.broadcast(good, {.root = engine.size()}); });
      refused("6 is not an op", [&] { return engine.allreduce(good, {.op = ReduceOp{6}}); });
      refused("splits for",
              [&] { return engine.alltoall(good, {.splits = std::vector<std::int64_t>(99)}); });
      refused("do not add up to the tensor's 4 rows", [&] {
        return engine.alltoall(good, {.splits = std::vector<std::int64_t>(engine.size(), 5)});
      });
      refused("scalar", [&] { return engine.reducescatter({good.data, good.dtype, {}}); });
      refused("only in an allreduce",
              [&] { return engine.reducescatter(good, {.op = ReduceOp::Adasum}); });
      refused("floating-point", [&] {
        return engine.allreduce({good.data, DType::Int32, {4}}, {.op = ReduceOp::Adasum});
      });
      refused("Max is not defined", [&] {
        return engine.allreduce({good.data, DType::Complex64, {2}}, {.op = ReduceOp::Max});
      });
      refused("tensors 0 and 1 of the group share",
              [&] { return engine.grouped_allreduce({good, part_of(good, 3, 1)}); });
      refused("holds rank 99",
              [&] { return engine.barrier({.process_set = ProcessSet({0, 99})}); });
      refused("lists rank 0 twice",
              [&] { return engine.barrier({.process_set = ProcessSet({0, 0})}); });
      refused("finite", [&] { return engine.allreduce(good, {.postscale = NAN}); });
      refused("NUL", [&] { return engine.barrier({std::string("a\0b", 3)}); });
      refused("longer than", [&] { return engine.barrier({std::string(5000, 'x')}); });
      refused("but the output is float32 [3]",
              [&] { return engine.allreduce(good, {good.data, good.dtype, {3}}); });
      refused("overlaps", [&] {
        return engine.allreduce({good.data, good.dtype, {2}},
                                {static_cast<float*>(good.data) + 1, good.dtype, {2}});
      });
      refused_tensor("bool cannot be averaged", {good.data, DType::Bool, {4}});
      refused_tensor("99 is not a dtype", {good.data, DType{99}, {4}});
      refused_tensor("shape [-1] has a negative", {good.data, good.dtype, {-1}});
      refused_tensor("shape [4611686018427387904] is too", {good.data, good.dtype, {1L << 62}});
      refused_tensor("the tensor has elements, but", {nullptr, good.dtype, {4}});
      refused_tensor("no back end serves", {good.data, good.dtype, {4}, {DeviceType{7}}});
    }
    expect_usable(engine, "");
  });
}

}  // namespace
}  // namespace roundel::test
