// The fast path of `sample`, for a call with no options but `n_step`, `gamma` and `beta`.
//
// A bad argument raises nothing here. The call is declined, and Python says what is wrong with it.
#include <nanobind/stl/shared_ptr.h>

#include "binding/fast_methods.hpp"
#include "binding/locking.hpp"
#include "binding/reader.hpp"

namespace relive::binding {
namespace {

// All these names are kept for the life of the process.
nb::handle fast_reader_name, values_name, size_keyword, n_step_keyword, gamma_keyword, beta_keyword;
nb::handle other_keywords[4];

// These two return false unless the value is one of Python's own numbers, and in range.
bool read_count(PyObject* value, size_t& count) {
  if (!PyLong_CheckExact(value)) return false;
  int overflow;
  const long long given = PyLong_AsLongLongAndOverflow(value, &overflow);
  count = static_cast<size_t>(given);
  return given >= 1 && given <= INT32_MAX;
}

bool read_fraction(PyObject* value, std::optional<double>& fraction) {
  if (!PyFloat_CheckExact(value)) return value == Py_None;
  fraction = PyFloat_AS_DOUBLE(value);
  return *fraction >= 0 && *fraction <= 1;
}

struct SampleOptions {
  size_t count = 0, n_step = 1;
  std::optional<double> gamma, beta;

  bool read(const Call& call) {
    if (call.positional.size() > 1) return false;
    if (!call.positional.empty() && !read_count(call.positional[0], count)) return false;
    for (size_t index = 0; index < call.names.size(); ++index) {
      if (!read_keyword(call.names[index], call.named[index])) return false;
    }
    return count > 0 && (gamma || n_step == 1);
  }

  bool read_keyword(nb::handle name, PyObject* value) {
    if (name.is(gamma_keyword)) return read_fraction(value, gamma);
    if (name.is(n_step_keyword)) return read_count(value, n_step);
    if (name.is(beta_keyword)) return read_fraction(value, beta);
    if (name.is(size_keyword)) return count == 0 && read_count(value, count);
    return value == Py_None &&
           std::ranges::any_of(other_keywords, [&](nb::handle other) { return name.is(other); });
  }
};

class FastReader {
 public:
  // The readers give a batch's arrays without `discount`, and with it.
  FastReader(nb::type_object batch_type, std::shared_ptr<Reader> plain,
             std::shared_ptr<Reader> discounted, double default_beta)
      : batch_type_(std::move(batch_type)),
        readers_{std::move(plain), std::move(discounted)},
        default_beta_(default_beta) {}

  nb::object try_sample(const SampleOptions& options) const {
    const auto& [count, n_step, gamma, beta] = options;
    Reader& reader = *readers_[gamma.has_value()];
    Store& store = reader.store();
    if (beta && !store.prioritized) return nb::none();
    if (n_step > 1 && with_lock(store, Gil::kKeep, [&] { return store.has_mostly_breaks(); })) {
      return nb::none();
    }
    auto* type = reinterpret_cast<PyTypeObject*>(batch_type_.ptr());
    nb::object batch = checked(type->tp_alloc(type, 0));
    const Request request{Draw{count}, n_step, gamma.value_or(0), beta.value_or(default_beta_),
                          {},          {}};
    nb::setattr(batch, values_name, reader.read(request));
    return batch;
  }

 private:
  nb::type_object batch_type_;
  std::shared_ptr<Reader> readers_[2];
  double default_beta_;
};

}  // namespace

nb::object try_sample(const Call& call) {
  SampleOptions options;
  if (!options.read(call)) return nb::none();
  const nb::object fast_reader = nb::getattr(call.self, fast_reader_name);
  const auto* reader = instance_of<FastReader>(fast_reader);
  return reader ? reader->try_sample(options) : nb::none();
}

void bind_fast_reader(nb::module_& module) {
  fast_reader_name = intern("_fast_reader");
  values_name = intern("_values");
  size_keyword = intern("batch_size");
  n_step_keyword = intern("n_step");
  gamma_keyword = intern("gamma");
  beta_keyword = intern("beta");
  constexpr const char* kOthers[] = {"hindsight", "reward_transform", "fields", "offsets"};
  std::ranges::transform(kOthers, other_keywords, intern);
  nb::class_<FastReader>(module, "FastReader")
      .def(nb::init<nb::type_object, std::shared_ptr<Reader>, std::shared_ptr<Reader>, double>());
}

}  // namespace relive::binding
