#include "support/engine.hpp"

namespace roundel::test {

std::shared_ptr<Accelerator> accelerator_for(const roundel::Engine& /*engine*/) { return nullptr; }

}  // namespace roundel::test
