#pragma once

namespace farstage {

// Lines that are multiplied by the same member.
struct alignas(16) Tile {
  int member;
  int size;
  int first;
  int unused;
};

}  // namespace farstage
