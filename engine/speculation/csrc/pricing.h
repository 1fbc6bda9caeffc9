// What a window is worth: its expected tokens over the time that it takes. `cost_model.py` learns these numbers.
#pragma once

#include "votes.h"

namespace farstage {

constexpr int kKnots = 13;

// A window being built.
struct Load {
  int rows;
  int64_t context;
  double tokens;  // That it is expected to commit.
  int64_t replayed = 0;  // Records, in a model with recurrent layers.

  Load plus(int position, double worth, int records = 0) const {
    return {rows + 1, context + position, tokens + worth, replayed + records};
  }
};

// What is in flight already.
struct Traffic {
  double busy;     // Seconds of the slowest machine or link.
  double tokens;   // That its windows are expected to commit.
  double latency;  // Theirs, on average.
};

// `CostModel`, as far as decode windows need it.
struct Prices {
  double knots[kKnots];
  double scale;
  double per_context;
  double selected_positions;
  double skipped;
  double link;
  double link_per_row;
  double host;
  double host_per_row;
  double busiest;
  // `link_costs.py` explains these.
  double stall_hazard;
  double stall_seconds;
  double cold_seconds;
  double open_rows;
  double flying_rows;
  double per_replay;

  double compute(const Load& load) const {
    const int knot = bit_length(load.rows) - 1;
    const double along = double(load.rows - (1 << knot)) / (1 << knot);
    const double attended = load.context - skipped * std::max(load.context - load.rows * selected_positions, 0.0);
    const double products = knots[knot] + along * (knots[knot + 1] - knots[knot]);
    return scale * (products + per_context * attended + per_replay * load.replayed);
  }

  // The seconds for which TCP is expected to hold a window up.
  double held_up(const Load& load) const {
    double seconds = 0;
    if (stall_hazard) seconds -= stall_seconds * std::expm1(-stall_hazard * load.rows);
    const double growth = (flying_rows + load.rows) / std::max(open_rows, flying_rows);
    if (cold_seconds && growth > 1) seconds += cold_seconds * std::log2(growth);
    return seconds;
  }

  double latency(const Load& load) const {
    return compute(load) + link + host + (link_per_row + host_per_row) * load.rows + held_up(load);
  }

  double occupancy(const Load& load) const {
    return std::max(busiest * compute(load) + host + host_per_row * load.rows, link_per_row * load.rows);
  }

  double rate(const Load& load, const Traffic& traffic = {}) const {
    const double trip = latency(load);
    if (!traffic.busy) return load.tokens / trip;
    const double busy = occupancy(load);
    const double cycle = trip + soft_max(trip, busy + traffic.busy) - soft_max(trip, busy);
    return load.tokens / cycle + traffic.tokens / soft_max(traffic.latency, busy + traffic.busy);
  }

  static double soft_max(double a, double b) {
    const auto sixth_power = [](double x) { return x * x * x * x * x * x; };
    return std::cbrt(std::sqrt(sixth_power(a) + sixth_power(b)));
  }
};

}  // namespace farstage
