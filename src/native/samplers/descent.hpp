// Finds the leaves of a tree of sums in which given points of the total fall.
#pragma once

#include "samplers/wide_tree.hpp"

namespace relive {

// Finds the leaf of each point, and overwrites `points` on the way. The tree must have some mass.
// Every leaf that is found has mass.
void descend(const WideTree<Sum>& tree, std::span<double> points, std::span<size_t> leaves);

// Which of eight children a point `offset` into their total mass falls in. `offset` becomes the
// point's place within that child. The child is never empty, even if rounding has put the point
// past the end; at least one must have mass.
inline size_t pick_child(const double* masses, double& offset) {
  double before[kFanOut];
  double total = 0;
  size_t child = 0;
  for (size_t index = 0; index < kFanOut; ++index) {
    before[index] = total;
    total += masses[index];
    child += total <= offset;
  }
  if (child == kFanOut) [[unlikely]] {
    do --child;
    while (child > 0 && masses[child] == 0);
  }
  offset -= before[child];
  return child;
}

}  // namespace relive
