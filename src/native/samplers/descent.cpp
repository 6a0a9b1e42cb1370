#include "samplers/descent.hpp"

namespace relive {
namespace {

// Moves the points from `row` on down one level, one point at a time.
void step_singly(const WideTree<Sum>& tree, size_t level, std::span<double> points,
                 std::span<size_t> nodes, size_t row) {
  const auto children = tree.at_level(level + 1), below = tree.at_level(level + 2);
  for (; row < nodes.size(); ++row) {
    nodes[row] = nodes[row] * kFanOut + pick_child(children.group(nodes[row]), points[row]);
    below.prefetch_group(nodes[row]);
  }
}

#ifdef RELIVE_AVX2
// `pick_child` for four rows side by side. Each lane makes the same additions in the same order, so
// draws don't depend on the processor. Returns how many rows it has done.
RELIVE_AVX2 size_t step_by_fours(const WideTree<Sum>& tree, size_t level, std::span<double> points,
                                 std::span<size_t> nodes) {
  const auto children = tree.at_level(level + 1), below = tree.at_level(level + 2);
  size_t row = 0;
  for (; row + 4 <= nodes.size(); row += 4) {
    const double *a = children.group(nodes[row]), *b = children.group(nodes[row + 1]);
    const double *c = children.group(nodes[row + 2]), *d = children.group(nodes[row + 3]);
    const __m256d point = _mm256_loadu_pd(&points[row]);
    __m256d total{}, before{}, passed{};
    __m256i child{};
    for (size_t pair = 0; pair < kFanOut; pair += 2) {
      const __m256d ac = _mm256_loadu2_m128d(c + pair, a + pair),
                    bd = _mm256_loadu2_m128d(d + pair, b + pair);
      for (int second = 0; second < 2; ++second) {
        total =
            _mm256_add_pd(total, second ? _mm256_unpackhi_pd(ac, bd) : _mm256_unpacklo_pd(ac, bd));
        passed = _mm256_cmp_pd(total, point, _CMP_LE_OQ);
        child = _mm256_sub_epi64(child, _mm256_castpd_si256(passed));  // true is -1
        before = _mm256_blendv_pd(before, total, passed);
      }
    }
    if (_mm256_movemask_pd(passed)) break;  // rounding has put a point past the end
    auto* four = reinterpret_cast<__m256i*>(&nodes[row]);
    _mm256_storeu_si256(four,
                        _mm256_add_epi64(_mm256_slli_epi64(_mm256_loadu_si256(four), 3), child));
    _mm256_storeu_pd(&points[row], _mm256_sub_pd(point, before));
    for (size_t lane = 0; lane < 4; ++lane) below.prefetch_group(nodes[row + lane]);
  }
  return row;
}
#endif

}  // namespace

// The whole batch goes down a level at a time, so that its cache misses overlap.
void descend(const WideTree<Sum>& tree, std::span<double> points, std::span<size_t> leaves) {
  std::ranges::fill(leaves, 0);
  for (size_t level = 0; level < tree.depth(); ++level) {
    size_t done = 0;
#ifdef RELIVE_AVX2
    if (has_avx2()) done = step_by_fours(tree, level, points, leaves);
#endif
    step_singly(tree, level, points, leaves, done);
  }
}

}  // namespace relive
