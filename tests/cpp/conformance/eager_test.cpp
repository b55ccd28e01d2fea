// A small operation that is alone on its rank is offered, and not negotiated. These mix the two
// ways.

#include <random>
#include <thread>
#include <tuple>

#include "support/job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;

Work sum_of_ones(const Engine& engine, std::string name, const ProcessSet& set = {}) {
  return engine.allreduce(make_tensor(DType::Int32, {3}, 1),
                          {.name = std::move(name), .op = ReduceOp::Sum, .process_set = set});
}

/// Makes the engine offer the operation before the next one is submitted.
Work offered(Work work) {
  std::ignore = work.poll();
  return work;
}

TEST_P(Conformance, PairsOffersWithOperationsThatOtherRanksNegotiate) {
  run([](const Engine& engine) {
    std::mt19937 random(engine.rank());
    for (int round = 0; round < 300; ++round) {
      std::vector<Work> works;
      for (int index = 0, first = static_cast<int>(random() % 2); index <= round % 2; ++index) {
        const int id = (first + index) % (round % 2 + 1);
        works.push_back(engine.allreduce(make_tensor(DType::Int32, {3}, round),
                                         {std::to_string(id), ReduceOp::Sum}));
        if (random() % 2 == 0) offered(works.back());
        if (random() % 50 == 0) std::this_thread::sleep_for(200us);
      }
      for (const Work& work : works) EXPECT_TRUE(holds(work.wait(), round * engine.size()));
    }
  });
}

TEST_P(Conformance, EndsAnOfferedOperationBeforeALaterBarrier) {
  run([](const Engine& engine) {
    for (int round = 0; round < 50; ++round) {
      const Work work = sum_of_ones(engine, "first");
      if (engine.rank() == round % engine.size()) offered(work);
      engine.barrier().wait();
      EXPECT_TRUE(work.ended());
      work.wait();
    }
  });
}

TEST_P(Conformance, CompletesAnOfferOfARankThatThenJoinsAndOneThatOthersHaveJoined) {
  run([](const Engine& engine) {
    const Work both = offered(sum_of_ones(engine, "all"));
    if (engine.rank() == 0) {
      EXPECT_TRUE(holds(sum_of_ones(engine, "rank 0").wait(), 1));
    }
    engine.join().wait();
    EXPECT_TRUE(holds(both.wait(), engine.size()));
  });
}

TEST_P(Conformance, RunsOperationsOfProcessSetsWhileAnOfferWaits) {
  run([](const Engine& engine) {
    std::optional<Work> early;
    if (engine.rank() == 0) early = offered(sum_of_ones(engine, "all"));
    EXPECT_TRUE(holds(sum_of_ones(engine, "own", ProcessSet({engine.rank()})).wait(), 1));
    if (engine.size() > 1 && engine.rank() < 2) {
      EXPECT_TRUE(holds(sum_of_ones(engine, "pair", ProcessSet({0, 1})).wait(), 2));
    }
    EXPECT_TRUE(holds((early ? *early : sum_of_ones(engine, "all")).wait(), engine.size()));
  });
}

TEST_P(Conformance, GathersRowsThatFitOnlySomeRanksOffers) {
  run([](const Engine& engine) {
    for (const std::int64_t most : {0, 3, 7, 5000, 65'700, 65'800, 70'000}) {
      const bool is_last = engine.rank() == engine.size() - 1;
      const Work work =
          engine.allgather(make_tensor(DType::Int32, {is_last ? most : 1}, engine.rank()));
      EXPECT_EQ(work.wait().shape.front(), engine.size() - 1 + most);
      EXPECT_TRUE(holds(work.wait(), [&](std::size_t index) {
        return std::min<std::size_t>(index, engine.size() - 1);
      }));
    }
  });
}

TEST_P(Conformance, GivesAnOfferedReductionTheBitsOfANegotiatedOne) {
  run([](const Engine& engine) {
    if (!engine.sums_in_order()) return;
    for (const DType dtype : kFloats) {
      for (const double prescale : {1.0, 0.3}) {
        const Values values = [&](std::size_t at) { return noise(engine.rank())(at) / 7; };
        const AllreduceOptions options{.prescale = prescale, .postscale = 1.7};
        const Work alone = engine.allreduce(make_tensor(dtype, {99}, values), options);
        alone.wait();
        const Work group = engine.grouped_allreduce(
            {make_tensor(dtype, {99}, values), make_tensor(dtype, {1}, 0)}, {}, options);
        EXPECT_TRUE(same_bits(alone.wait(), group.wait()));
      }
    }
  });
}

}  // namespace
}  // namespace roundel::test
