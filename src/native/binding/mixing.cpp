// Moves rows between batches, which in NumPy would cost more than drawing them.
#include <nanobind/stl/vector.h>

#include <numeric>

#include "base/random.hpp"
#include "binding/arrays.hpp"
#include "memory/gather.hpp"

namespace relive::binding {
namespace {

class Mixer {
 public:
  Mixer(const std::vector<size_t>& counts, uint64_t seed) : counts_(counts) {
    size_t total = 0;
    for (const size_t count : counts) {
      if (count > kMaxBatchBytes / kCacheLine) fail("too many rows");
      total += count;
    }
    targets_.resize(total);
    std::iota(targets_.begin(), targets_.end(), 0);
    Random::from_seed(seed).shuffle(std::span(targets_));
  }

  // `parts` are nested alike. A key that some dict lacks is left out.
  nb::object mix(const std::vector<nb::object>& parts, size_t depth) {
    if (depth > kMaxDepth + 1) fail("the nesting is too deep");
    std::vector<nb::object> children(parts.size());
    const auto all_have = [&](nb::handle key) {
      for (size_t index = 0; index < parts.size(); ++index) {
        if (PyDict_Check(parts[index].ptr()) && !PyDict_GetItem(parts[index].ptr(), key.ptr()))
          return false;
        children[index] = parts[index][key];
      }
      return true;
    };
    if (PyDict_Check(parts[0].ptr())) {
      nb::dict mixed;
      for (const auto [key, child] : nb::borrow<nb::dict>(parts[0])) {
        if (all_have(key)) mixed[key] = mix(children, depth + 1);
      }
      return mixed;
    }
    if (!PyTuple_Check(parts[0].ptr())) return mix_arrays(parts);
    nb::list mixed;
    for (size_t index = 0; index < nb::len(parts[0]); ++index) {
      if (all_have(nb::int_(index))) mixed.append(mix(children, depth + 1));
    }
    return nb::tuple(mixed);
  }

  // For each row, the label of the batch that it came from.
  nb::object label_rows(const std::vector<int64_t>& labels) const {
    std::vector<int64_t> values(targets_.size());
    for (size_t batch = 0, row = 0; batch < counts_.size(); ++batch) {
      for (const size_t end = row + counts_[batch]; row < end; ++row)
        values[targets_[row]] = labels.at(batch);
    }
    return to_array(values, NPY_INT64);
  }

 private:
  nb::object mix_arrays(const std::vector<nb::object>& arrays) {
    PyArrayObject* first = plain_array(arrays[0]);
    if (!first || PyArray_NDIM(first) == 0) fail("expected a contiguous array of rows");
    const npy_intp* shape = PyArray_SHAPE(first);
    const ArrayType type(reinterpret_cast<PyObject*>(PyArray_DESCR(first)),
                         {shape + 1, shape + PyArray_NDIM(first)});
    starts_.clear();
    for (const nb::object& array : arrays) {
      starts_.push_back(bytes_of(array, counts_[starts_.size()] * type.bytes));
    }
    ResultMemory memory = allocate_result(targets_.size() * type.bytes);
    with_copier(type.bytes, [&, out = memory.get(), bytes = type.bytes](auto copy) {
      const size_t* target = targets_.data();
      for (size_t batch = 0; batch < counts_.size(); ++batch) {
        const std::byte* from = starts_[batch];
        for (const size_t* end = target + counts_[batch]; target < end; from += bytes)
          copy(out + *target++ * bytes, from, bytes);
      }
    });
    const npy_intp leading[] = {static_cast<npy_intp>(targets_.size())};
    return wrap_array(std::move(memory), leading, type);
  }

  const std::vector<size_t>& counts_;
  std::vector<size_t> targets_;  // in the result, for the rows of all the batches in turn
  std::vector<const std::byte*> starts_;
};

// The mixed batch, and then an array for each list of labels.
nb::tuple mix(const std::vector<nb::object>& batches, const std::vector<size_t>& counts,
              const std::vector<std::vector<int64_t>>& labels, uint64_t seed) {
  if (batches.empty() || batches.size() != counts.size()) fail("expected a count for each batch");
  Mixer mixer(counts, seed);
  nb::list results;
  results.append(mixer.mix(batches, 0));
  for (const auto& list : labels) results.append(mixer.label_rows(list));
  return nb::tuple(results);
}

// target[mask] = source[mask]. It returns false, having done nothing, unless both are plain.
bool copy_rows(nb::handle target, nb::handle mask, nb::handle source) {
  PyArrayObject *to = plain_array(target), *from = plain_array(source), *rows = plain_array(mask);
  if (!to || !from || !rows || !PyArray_ISWRITEABLE(to) || !PyArray_ISNUMBER(to) ||
      PyArray_TYPE(to) != PyArray_TYPE(from) || !PyArray_SAMESHAPE(to, from) ||
      PyArray_NDIM(to) == 0 || PyArray_SIZE(to) == 0) {
    return false;
  }
  const auto count = static_cast<size_t>(PyArray_DIM(to, 0));
  const size_t bytes = static_cast<size_t>(PyArray_NBYTES(to)) / count;
  const std::byte *chosen = bytes_of(mask, count), *in = bytes_of(source, count * bytes);
  auto* out = static_cast<std::byte*>(PyArray_DATA(to));
  // Gathering every row, from one side or the other, needs no branch that the mask decides.
  std::vector<std::byte> kept(out, out + count * bytes);
  std::vector<const std::byte*> origins(count);
  const std::byte* const sides[] = {kept.data(), in};
  for (size_t row = 0; row < count; ++row)
    origins[row] = sides[chosen[row] != std::byte{0}] + row * bytes;
  gather(origins, {0, bytes}, out);
  return true;
}

}  // namespace

void bind_mixing(nb::module_& module) {
  module.def("mix", mix);
  module.def("copy_rows", copy_rows);
}

}  // namespace relive::binding
