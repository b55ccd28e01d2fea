#pragma once

namespace roundel::detail {

/// roundelrun sets torchrun's variables too. Its TORCHELASTIC_RUN_ID starts with this.
constexpr const char* kRunIdPrefix = "roundelrun-";

}  // namespace roundel::detail
