#pragma once

#include <string>
#include <string_view>

#include "protocol/messages.hpp"

namespace roundel::detail {

// A message is a run of reports (child to parent) or of decisions (parent to child). All ranks of a
// job run one version of Roundel, so the format is not versioned. No message starts with byte 254
// or 255, which mark the Channel's other traffic.

/// Writes the same bytes as the Report overload, without copying the request into a Report.
void append(std::string& message, const ReadyRequest& request);
void append(std::string& message, const Report& report);
void append(std::string& message, const Decision& decision);

// These take one record off the front, and throw if it is malformed.
Report take_report(std::string_view& message);
Decision take_decision(std::string_view& message);

}  // namespace roundel::detail
