// A ticket is the tensor that leads from a Start op to its Wait. Any thread may call these.
#pragma once

#include "flight.hpp"

namespace roundel::tensorflow {

/// If the ticket is dropped unused, as when another node fails the step, the flight is kept until
/// it has ended.
Reference issue_ticket(FlightPtr flight);

/// A ticket can be redeemed once.
FlightPtr redeem(const Reference& ticket);

/// Returns when no operation that has had a ticket is in flight under this request's name.
void await_turn(const Request& request);

}  // namespace roundel::tensorflow
