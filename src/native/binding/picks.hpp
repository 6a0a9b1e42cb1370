// What Python hands a read to say which steps it begins from.
#pragma once

#include "binding/arrays.hpp"
#include "views/picking.hpp"

namespace relive::binding {

// A `Selected`, with the store that it must not outlive.
struct Selection {
  std::shared_ptr<Store> store;
  std::unique_ptr<Selected> selected;
};

struct SelectionDraw {
  std::shared_ptr<Selection> selection;
  size_t count;
};

// `rows` is a number to draw, a SelectionDraw, a Choice or an array of ids. None stands for all the
// stored steps, and a Selection for all of its own.
Picks read_picks(nb::handle rows, const Store& store);

}  // namespace relive::binding
