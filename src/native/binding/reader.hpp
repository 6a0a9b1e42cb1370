// A prepared read, whose results come back as nested NumPy arrays.
#pragma once

#include "binding/nesting.hpp"
#include "views/query.hpp"

namespace relive::binding {

class Reader {
 public:
  // For each output: its rows, kind, column, dtype and shape, and its list of offsets.
  using OutputList = std::vector<
      std::tuple<RowSet, OutputKind, size_t, nb::handle, std::vector<npy_intp>, size_t>>;
  using OffsetList = std::vector<std::pair<Timeline, std::vector<int64_t>>>;

  Reader(std::shared_ptr<Store> store, const OutputList& outputs, nb::handle pattern,
         const OffsetList& offsets, bool needs_next_obs);

  Store& store() const { return query_.store(); }
  nb::object read(const Request& request);

 private:
  struct Form {
    bool is_item_data;
    bool per_step;   // whether it has an entry for each step of a sequence
    size_t offsets;  // how many it has for each row, or 0
  };

  Query query_;
  Nesting nesting_;
  std::vector<ArrayType> types_;
  std::vector<Form> forms_;
  // The size of the last read's ragged fields, which is the best guess at the next read's.
  size_t last_item_bytes_ = 0;
};

}  // namespace relive::binding
