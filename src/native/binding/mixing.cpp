// Moves rows between batches, which in NumPy would cost more than drawing them.
#include <nanobind/stl/vector.h>

#include <cmath>
#include <numeric>
#include <optional>

#include "base/random.hpp"
#include "binding/arrays.hpp"
#include "memory/gather.hpp"

namespace relive::binding {
namespace {

// Takes rows of several batches, as if those lay end to end. Without `rows`, it takes all in order.
class Joiner {
 public:
  explicit Joiner(std::optional<std::vector<int64_t>> rows) : rows_(std::move(rows)) {}

  // `parts` are nested alike, and a key that some dict lacks is left out. The result is null
  // unless every leaf is a plain array of numbers.
  nb::object join(const std::vector<nb::object>& parts, size_t depth) {
    if (depth > kMaxDepth + 1) fail("the nesting is too deep");
    const bool is_dict = PyDict_Check(parts[0].ptr());
    if (!is_dict && !PyTuple_Check(parts[0].ptr())) return join_arrays(parts);

    nb::dict joined;
    std::vector<nb::object> children(parts.size());
    const auto join_child = [&](nb::handle key) {
      for (size_t part = 0; part < parts.size(); ++part) {
        if (is_dict && !PyDict_GetItem(parts[part].ptr(), key.ptr())) return true;
        children[part] = parts[part][key];
      }
      const nb::object child = join(children, depth + 1);
      if (child.is_valid()) joined[key] = child;
      return child.is_valid();
    };
    if (is_dict) {
      for (const auto [key, child] : nb::borrow<nb::dict>(parts[0])) {
        if (!join_child(key)) return {};
      }
      return joined;
    }
    for (size_t index = 0; index < nb::len(parts[0]); ++index) {
      if (!join_child(nb::int_(index))) return {};
    }
    return nb::tuple(joined.values());
  }

 private:
  struct Place {
    size_t part, row;
  };

  // The first leaf tells how many rows each part has.
  void find_places(const std::vector<nb::object>& arrays) {
    std::vector<size_t> ends;
    for (const nb::object& array : arrays) {
      counts_.push_back(static_cast<size_t>(PyArray_DIM(plain_array(array), 0)));
      ends.push_back(counts_.back() + (ends.empty() ? 0 : ends.back()));
    }
    row_count_ = rows_ ? rows_->size() : ends.back();
    if (!rows_) return;
    places_.reserve(row_count_);
    for (const int64_t signed_row : *rows_) {
      const auto row = static_cast<size_t>(signed_row);
      if (row >= ends.back()) fail("a row is out of range");
      // The rows are in random order, so a count is faster than a search that must branch.
      size_t part = 0;
      for (const size_t end : ends) part += row >= end;
      places_.push_back({part, row - (ends[part] - counts_[part])});
    }
  }

  nb::object join_arrays(const std::vector<nb::object>& arrays) {
    for (const nb::object& array : arrays) {
      PyArrayObject* plain = plain_array(array);
      if (!plain || !PyArray_ISNUMBER(plain) || PyArray_NDIM(plain) == 0) return {};
    }
    if (counts_.empty()) find_places(arrays);
    PyArrayObject* first = plain_array(arrays[0]);
    const npy_intp* shape = PyArray_SHAPE(first);
    const ArrayType type(reinterpret_cast<PyObject*>(PyArray_DESCR(first)),
                         {shape + 1, shape + PyArray_NDIM(first)});
    if (type.bytes && row_count_ > kMaxBatchBytes / type.bytes) fail("too many rows");
    starts_.clear();
    for (const nb::object& array : arrays) {
      starts_.push_back(bytes_of(array, counts_[starts_.size()] * type.bytes));
    }
    ResultMemory memory = allocate_result(row_count_ * type.bytes);
    rows_ ? copy_chosen(type.bytes, memory.get()) : copy_all(type.bytes, memory.get());
    const npy_intp leading[] = {static_cast<npy_intp>(row_count_)};
    return wrap_array(std::move(memory), leading, type);
  }

  void copy_chosen(size_t bytes, std::byte* out) const {
    with_copier(bytes, [&, starts = starts_.data()](auto copy) {
      for (const auto [part, row] : places_) {
        copy(out, starts[part] + row * bytes, bytes);
        out += bytes;
      }
    });
  }

  void copy_all(size_t bytes, std::byte* out) const {
    for (const std::byte* start : starts_) prefetch(start);
    for (size_t part = 0; part < starts_.size(); ++part) {
      out = std::copy_n(starts_[part], counts_[part] * bytes, out);
    }
  }

  std::optional<std::vector<int64_t>> rows_;
  size_t row_count_ = 0;
  std::vector<size_t> counts_;
  std::vector<Place> places_;  // of each row of the result
  std::vector<const std::byte*> starts_;
};

// None unless every leaf is a plain array of numbers.
nb::object join_rows(const std::vector<nb::object>& parts, nb::handle rows) {
  if (parts.empty()) fail("expected some batches");
  Joiner joiner(rows.is_none() ? std::nullopt : std::optional(read_integers(rows)));
  const nb::object joined = joiner.join(parts, 0);
  return joined.is_valid() ? joined : nb::none();
}

// A random permutation of the numbers below `count`.
nb::object random_order(size_t count, uint64_t seed) {
  if (count > kMaxBatchBytes / kCacheLine) fail("too many rows");
  std::vector<size_t> targets(count);
  std::iota(targets.begin(), targets.end(), 0);
  Random::from_seed(seed).shuffle(std::span(targets));
  // Its inverse is as random, and is the order that a released mixture's pickle goes on with.
  nb::object order = new_vector(count, NPY_INT64);
  int64_t* rows = data_of<int64_t>(order);
  for (size_t row = 0; row < count; ++row) rows[targets[row]] = static_cast<int64_t>(row);
  return order;
}

// id * scale + offset for each id, in the ids' shape. Padding stays padding.
nb::object scale_ids(nb::handle array, int64_t scale, int64_t offset) {
  std::vector<Id> ids = read_integers(array);
  for (Id& id : ids) {  // unsigned, since a signed overflow would be undefined
    const auto scaled = static_cast<uint64_t>(id) * static_cast<uint64_t>(scale);
    id = id < 0 ? kPadding : static_cast<Id>(scaled + static_cast<uint64_t>(offset));
  }
  nb::object result = checked(PyArray_NewLikeArray(plain_array(array), NPY_CORDER, nullptr, 0));
  std::ranges::copy(ids, data_of<Id>(result));
  return result;
}

// The rows that a mask of `count` bools selects.
std::vector<size_t> rows_in(nb::handle mask, size_t count) {
  const std::byte* is_set = bytes_of(mask, count);
  std::vector<size_t> rows(count);
  size_t kept = 0;
  for (size_t row = 0; row < count; ++row) {
    rows[kept] = row;
    kept += is_set[row] != std::byte{0};
  }
  rows.resize(kept);
  return rows;
}

// Whether both are plain arrays of one type with rows of one shape, and `target` can be written.
bool have_like_rows(nb::handle target, nb::handle source) {
  PyArrayObject *to = plain_array(target), *from = plain_array(source);
  return to && from && PyArray_ISWRITEABLE(to) && PyArray_ISNUMBER(to) &&
         PyArray_TYPE(to) == PyArray_TYPE(from) && PyArray_NDIM(to) == PyArray_NDIM(from) &&
         PyArray_NDIM(to) > 0 && PyArray_SIZE(to) > 0 &&
         PyArray_CompareLists(PyArray_SHAPE(to) + 1, PyArray_SHAPE(from) + 1, PyArray_NDIM(to) - 1);
}

size_t length_of(nb::handle array) {
  return static_cast<size_t>(PyArray_DIM(plain_array(array), 0));
}

// target[mask] = source[mask]. It returns false, having done nothing, unless both are plain.
bool copy_rows(nb::handle target, nb::handle mask, nb::handle source) {
  if (!have_like_rows(target, source) || !plain_array(mask)) return false;
  const size_t count = length_of(target);
  const size_t bytes = static_cast<size_t>(PyArray_NBYTES(plain_array(target))) / count;
  const std::byte* in = bytes_of(source, count * bytes);
  with_copier(bytes, [&, out = data_of(target)](auto copy) {
    for (const size_t row : rows_in(mask, count)) copy(out + row * bytes, in + row * bytes, bytes);
  });
  return true;
}

// rewards[mask] = values. It returns false, having done nothing, unless the values are a plain
// array of finite float32, of just that shape.
bool put_rewards(nb::handle rewards, nb::handle mask, nb::handle values) {
  if (!have_like_rows(rewards, values) || PyArray_TYPE(plain_array(values)) != NPY_FLOAT) {
    return false;
  }
  const std::vector<size_t> rows = rows_in(mask, length_of(rewards));
  const size_t width = static_cast<size_t>(PyArray_SIZE(plain_array(rewards))) / length_of(rewards);
  const float* in = data_of<float>(values);
  if (length_of(values) != rows.size() ||
      !std::all_of(in, in + rows.size() * width, [](float one) { return std::isfinite(one); })) {
    return false;
  }
  float* const out = data_of<float>(rewards);
  for (const size_t row : rows) {
    for (size_t part = 0; part < width; ++part) out[row * width + part] = *in++;
  }
  return true;
}

}  // namespace

void bind_mixing(nb::module_& module) {
  module.def("join_rows", join_rows, nb::arg("parts"), nb::arg("rows").none());
  module.def("random_order", random_order);
  module.def("scale_ids", scale_ids);
  module.def("copy_rows", copy_rows);
  module.def("put_rewards", put_rewards, nb::arg("rewards"), nb::arg("mask"),
             nb::arg("values").none());
}

}  // namespace relive::binding
