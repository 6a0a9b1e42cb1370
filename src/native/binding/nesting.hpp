// A nest of dicts and tuples whose leaves are numbered. It takes values apart and puts batches
// together, so that no Python code runs for each field.
#pragma once

#include "binding/arrays.hpp"

namespace relive::binding {

class Nesting {
 public:
  // `pattern` is a nest whose leaves are ints below `leaf_count`. A tuple in it may have a
  // namedtuple's `_fields`.
  Nesting(nb::handle pattern, size_t leaf_count, size_t depth = 0) {
    if (depth > kMaxDepth + 1) fail("the nesting is too deep");
    if (PyDict_CheckExact(pattern.ptr())) {
      kind_ = Kind::kDict;
      for (const auto [key, child] : nb::borrow<nb::dict>(pattern)) {
        keys_.push_back(nb::borrow(key));
        children_.emplace_back(child, leaf_count, depth + 1);
      }
    } else if (PyTuple_Check(pattern.ptr())) {
      kind_ = Kind::kTuple;
      names_ = nb::getattr(pattern, "_fields", nb::handle());
      for (const nb::handle child : pattern) children_.emplace_back(child, leaf_count, depth + 1);
    } else {
      leaf_ = nb::cast<size_t>(pattern);
      if (leaf_ >= leaf_count) fail("leaf ", leaf_, " is out of range");
    }
  }

  // Calls `accept(leaf number, value)` on each leaf. Returns false as soon as `accept` does, or if
  // `value` isn't nested like the pattern.
  template <class Accept>
  bool match(nb::handle value, Accept& accept) const {
    return kind_ == Kind::kLeaf ? accept(leaf_, value) : match_children(value, accept);
  }

  bool has(size_t leaf) const {
    if (kind_ == Kind::kLeaf) return leaf == leaf_;
    return std::ranges::any_of(children_, [&](const Nesting& child) { return child.has(leaf); });
  }

  nb::object build(const std::vector<nb::object>& leaves) const {
    if (kind_ == Kind::kLeaf) return leaves[leaf_];
    if (kind_ == Kind::kTuple) {
      nb::list items;
      for (const Nesting& child : children_) items.append(child.build(leaves));
      return nb::tuple(items);
    }
    nb::dict items;
    for (size_t index = 0; index < children_.size(); ++index) {
      if (PyDict_SetItem(items.ptr(), keys_[index].ptr(), children_[index].build(leaves).ptr())) {
        throw nb::python_error();
      }
    }
    return items;
  }

 private:
  enum class Kind { kLeaf, kDict, kTuple };

  template <class Accept>
  bool match_children(nb::handle value, Accept& accept) const {
    PyObject* nest = value.ptr();
    const auto count = static_cast<Py_ssize_t>(children_.size());
    const bool is_dict = kind_ == Kind::kDict;
    if (is_dict ? !(PyDict_CheckExact(nest) || PyODict_CheckExact(nest)) ||
                      PyDict_GET_SIZE(nest) != count
                : !PyTuple_Check(nest) || PyTuple_GET_SIZE(nest) != count || !is_in_order(value)) {
      return false;
    }
    for (size_t index = 0; index < children_.size(); ++index) {
      const nb::object child = nb::borrow(is_dict ? PyDict_GetItem(nest, keys_[index].ptr())
                                                  : PyTuple_GET_ITEM(nest, index));
      if (!child.is_valid() || !children_[index].match(child, accept)) return false;
    }
    return true;
  }

  // False for a namedtuple whose `_fields` differ from the pattern's. Such a tuple is left to
  // Python, which matches the fields by name.
  bool is_in_order(nb::handle tuple) const {
    if (!names_.is_valid() || PyTuple_CheckExact(tuple.ptr()) || tuple.type().is(known_type_))
      return true;
    if (!nb::getattr(tuple, "_fields", names_).equal(names_)) return false;
    known_type_ = nb::borrow(tuple.type());
    return true;
  }

  nb::object names_;               // the pattern's `_fields`, if it has any
  mutable nb::object known_type_;  // the last type of tuple whose `_fields` matched
  Kind kind_ = Kind::kLeaf;
  size_t leaf_ = 0;
  std::vector<nb::object> keys_;
  std::vector<Nesting> children_;
};

}  // namespace relive::binding
