#include "checkpoint/log_exporter.hpp"

namespace relive {

size_t LogExporter::add(const RowFormat& format, const std::byte* row, Runs* runs) {
  logs_.resize(log_count(format));
  size_t number = 0, bytes = 0;
  const auto add_field = [&](const auto& field) {
    LogRun* run = runs ? &runs->at(number) : nullptr;
    bytes += logs_[number++].add(format, row, {field.obs, field.next_obs}, run);
  };
  std::ranges::for_each(format.frame_fields, add_field);
  std::ranges::for_each(format.item_fields, add_field);
  return bytes;
}

size_t LogExporter::Log::add(const RowFormat& format, const std::byte* row,
                             RowFormat::ColumnPair columns, LogRun* run) {
  const uint32_t stream = header_of(row).stream;
  newest_of_stream.resize(std::max<size_t>(newest_of_stream.size(), stream + size_t{1}));
  std::vector<Numbered>& known = newest_of_stream[stream];
  const int64_t bytes_before = totals.bytes;
  for (const size_t column : {columns.first, columns.second}) {
    for (const LogRef entry : format.refs_in(row, column)) {
      const auto found = std::ranges::find(known, entry, &Numbered::entry);
      const bool is_new = found == known.end();
      known.push_back({entry, is_new ? totals.entries++ : found->number});
      if (is_new) totals.bytes += entry.bytes;
      if (run) run->numbers.push_back(known.back().number);
      if (run && is_new) {
        run->new_entries.push_back(entry);
        run->ends.push_back(totals.bytes);
      }
    }
  }
  const size_t depth = format.refs_in(row, columns.second).size();
  known.erase(known.begin(), known.end() - static_cast<ptrdiff_t>(depth));
  return static_cast<size_t>(totals.bytes - bytes_before) + 2 * depth * sizeof(int64_t);
}

std::vector<LogExporter::Totals> LogExporter::totals(const RowFormat& format) const {
  std::vector<Totals> all;
  for (const Log& log : logs_) all.push_back(log.totals);
  all.resize(log_count(format));
  return all;
}

}  // namespace relive
