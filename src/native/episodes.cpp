#include "episodes.hpp"

#include "samplers/sampler.hpp"

namespace relive {
namespace {

void require_room(size_t ids) {
  if (ids > kMaxBatchBytes / kCacheLine) fail("a batch of ", ids, " steps is past the limit");
}

}  // namespace

std::vector<Id> draw_episodes(const EpisodeIndex& index, Random& random, size_t count,
                              bool replace) {
  require_room(count);
  const size_t whole = index.whole_count();
  if (whole == 0) fail<NotEnoughData>("no episode has ended and is stored whole yet");
  if (!replace && count > whole) {
    fail<NotEnoughData>("can't draw ", count, " distinct episodes: the buffer holds ", whole,
                        " whole ones");
  }
  std::vector<Id> chosen(count);
  if (replace) {
    for (Id& rank : chosen) rank = static_cast<Id>(random.below(whole));
  } else {
    draw_distinct(random, whole, chosen);
  }
  for (Id& entry : chosen) entry = index.whole_start(static_cast<size_t>(entry));
  return chosen;
}

EpisodeSteps list_episode_steps(const Ring& ring, const EpisodeIndex& index,
                                std::span<const Id> members) {
  EpisodeSteps steps;
  size_t total = 0;
  for (const Id member : members) {
    const uint32_t length = index.episode_span(ring.header(member)).length();
    steps.lengths.push_back(length);
    require_room(total += length);
  }
  std::vector<Place> places;
  places.reserve(total);
  for (const Id member : members) {
    const Header& step = ring.header(member);
    const Span span = index.episode_span(step);
    for (uint32_t position = span.first; position != span.end; ++position) {
      places.push_back({step.stream, position});
    }
  }
  steps.ids.resize(total);
  index.locate(places, steps.ids);
  return steps;
}

EpisodeTable tabulate_episodes(const Ring& ring, const EpisodeIndex& index, size_t reward_width) {
  EpisodeTable table;
  table.returns.resize(index.whole_count() * reward_width);
  std::vector<size_t> row_of;  // by the index's episode number
  for (Id id = ring.tail(); id < ring.head(); ++id) {
    const Header& step = ring.header(id);
    if (!index.is_whole(step)) continue;
    if (step.flags & kFirst) {
      row_of.resize(std::max<size_t>(row_of.size(), step.episode + 1));
      row_of[step.episode] = table.first_ids.size();
      table.first_ids.push_back(id);
      table.lengths.push_back(index.episode_span(step).length());
    }
    for (size_t part = 0; part < reward_width; ++part) {
      table.returns.at(row_of.at(step.episode) * reward_width + part) += step.reward()[part];
    }
  }
  return table;
}

std::vector<Place> draw_goals(const Ring& ring, const EpisodeIndex& index, const GoalRule& rule,
                              Random& random, std::span<const Id> steps) {
  std::vector<Place> places(steps.size());
  for (const Id id : steps) index.prefetch_episode(ring.header(id));
  for (size_t row = 0; row < steps.size(); ++row) {
    const bool anywhere = rule.strategy == GoalStrategy::kRandom;
    const Header& step = ring.header(
        anywhere ? ring.tail() + static_cast<Id>(random.below(ring.size())) : steps[row]);
    Span span = anywhere ? Span{step.position, step.position + 1} : index.episode_span(step);
    if (rule.strategy == GoalStrategy::kFuture) span.first = step.position;
    if (rule.strategy == GoalStrategy::kFinal) span.first = span.end - 1;
    // A goal is drawn for every row, since a branch on the ratio couldn't be predicted.
    const uint32_t position = span.first + static_cast<uint32_t>(random.below(span.length()));
    places[row] = {step.stream * (random.fraction() < rule.ratio), position};
    index.prefetch_bucket(places[row]);
  }
  return places;
}

}  // namespace relive
