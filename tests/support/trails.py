"""Interleaved episodes in a wrapped ring, and a list of each one's ids to check reads against."""

import numpy as np


class Trails:
    """Step t of episode e has the place 100 e + t, from which `fields(place)` makes its values.

    Its reward is its place too. Episodes end in turn by a termination, a truncation and
    `end_episode`, and each stream's newest is still open.
    """

    def __init__(self, buffer, fields=None, steps=90, streams=3):
        self.buffer, self.fields = buffer, fields or plain_fields
        self.place_of, self.ids_of = {}, {}
        rng, places = np.random.default_rng(0), [100 * e for e in range(streams)]
        begun = streams
        for stream in rng.integers(streams, size=steps).tolist():
            place, ends = places[stream], rng.random() < 0.15
            flags = {"terminated": ends and begun % 3 == 0, "truncated": ends and begun % 3 == 1}
            step = self.fields(place) | {"next_obs": self.fields(place + 1)["obs"]}
            id = buffer.add(**step, **flags, reward=place, stream=stream)
            self.place_of[id] = place
            self.ids_of.setdefault(place // 100, []).append(id)
            places[stream] += 1
            if ends:
                buffer.end_episode(stream)
                places[stream], begun = 100 * begun, begun + 1
        self.oldest = steps - buffer.capacity
        assert self.oldest > 0

    def stored(self, place):
        """The ids of the stored steps of the episode that holds a place."""
        return [id for id in self.ids_of[int(place) // 100] if id >= self.oldest]

    def shifted(self, places, offsets, is_obs=False):
        """The places so far from these, and the mask. Observations go one further than steps."""
        places = np.asarray(places).astype(int)
        bounds = [[self.place_of[self.stored(p)[end]] for end in (0, -1)] for p in places]
        first, last = np.transpose(bounds)[..., None]
        wanted = places[:, None] + np.asarray(offsets)
        clamped = np.clip(wanted, first, last + is_obs)
        return clamped, clamped != wanted


def plain_fields(place):
    return {"obs": np.float32(place), "action": place}


def nested_fields(place):
    obs = {"state": np.float32([place, -place]), "arm": (np.int32(place), {"grip": place})}
    return {"obs": obs, "action": place, "cost": place, "next_mask": place + 1}
