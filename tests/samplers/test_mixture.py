import copy

import gymnasium as gym
import numpy as np
import pytest

import relive
from relive.integrations.gymnasium import record
from relive.io import from_minari
from support.devices import DEVICE, on_host
from support.goals import sparse, walk
from support.helpers import add_run, assert_frequencies, assert_same, filled, varied_buffer


def mixture(*members):
    return relive.Mixture({f"m{index}": member for index, member in enumerate(members)}, seed=0)


def test_shares_are_exact_and_the_order_is_shuffled():
    mixed = mixture((filled(9), 0.1), (filled(9), 0.2), (relive.Buffer(9), 0), (filled(9), 0.7))
    sources = np.array([mixed.sample(10).source for _ in range(2000)])
    assert (np.sort(sources) == [0, 1, 1] + [3] * 7).all()
    for position in (0, 9):
        assert_frequencies(sources[:, position], {0: 1, 1: 2, 3: 7})


def test_remainders_are_drawn_at_random():
    mixed = mixture((filled(9), 1), (filled(9), 2), (filled(9), 7))
    counts = np.array([np.bincount(mixed.sample(4).source, minlength=3) for _ in range(2000)])
    assert (counts.sum(1) == 4).all()
    for source, expected in enumerate([{0: 6, 1: 4}, {0: 2, 1: 8}, {2: 2, 3: 8}]):
        assert_frequencies(counts[:, source], expected)


def test_each_member_keeps_its_own_distribution_after_a_wrap():
    batch = mixture((filled(25, 10), 1), (filled(37, 8, sampler=relive.Recent(2)), 1)).sample(9000)
    assert_frequencies(batch.local_id[batch.source == 0], dict.fromkeys(range(15, 25), 1))
    assert_frequencies(
        batch.local_id[batch.source == 1], {id: 2 ** (id / 2) for id in range(29, 37)}
    )


def test_rows_are_the_members_own_whatever_their_storage(tmp_path):
    members = (
        varied_buffer(compress=True),
        varied_buffer(sampler=relive.Shuffled(), scratch_dir=tmp_path),
    )
    members[1].update(members[1].ids(), state=np.zeros((30, 2)))
    batch = mixture((members[0], 1), (members[1], 3)).sample(40, n_step=3, gamma=0.5, beta=1)
    assert "probability" not in batch
    assert (batch.weight[batch.source == 0] < 1).any()
    for source, member in enumerate(members):
        rows = batch[batch.source == source]
        expected = member.get(rows.local_id, n_step=3, gamma=0.5)
        for key in expected.keys() - {"id", "weight", "probability"}:
            assert_same(rows[key], expected[key])


def test_priorities_go_to_the_right_member_and_pass_over_the_rest():
    members = [
        filled(5, sampler=s)
        for s in (relive.Prioritized(eps=0), relive.Uniform(), relive.RankPrioritized())
    ]
    mixed = mixture(*((member, 1) for member in members))
    batch = mixed.sample(300).to_torch()
    assert mixed.update_priorities(batch.id, 100 * batch.source + batch.local_id + 1) == 200
    assert members[0].priorities(range(5)).tolist() == [1, 2, 3, 4, 5]
    assert members[2].priorities(range(5)).tolist() == [201, 202, 203, 204, 205]
    for ids, errors, message in [
        (batch.id, np.where(batch.source == 2, np.nan, 9), "errors: expected finite values"),
        ([batch.id[0], batch.id.max() + 3], [9, 9], f"id {batch.id.max() + 3} was never issued"),
    ]:
        with pytest.raises(ValueError, match=message):
            mixed.update_priorities(ids, errors)
    assert members[0].priorities(0) == 1


def test_sequences_write_back_to_the_right_member():
    members = [relive.Buffer(9, sampler=relive.Prioritized(eps=0), seed=0) for _ in range(2)]
    for member in members:
        add_run(member, [1] * 3, state=0)
    mixed = mixture((members[0], 1), (members[1], 1))
    batch = mixed.sample_sequences(40, 2, burn_in=1)
    assert ((batch.id == -1) == ~batch.valid).all()
    assert (
        mixed.update(batch.id, state=10 * batch.source[:, None] + batch.local_id)
        == batch.valid.sum()
    )
    mixed.update_priorities(batch.anchor_id, batch.source + 5)
    assert [m.get(range(3)).state.tolist() for m in members] == [[0, 1, 2], [10, 11, 12]]
    assert [m.priorities(range(3)).tolist() for m in members] == [[5] * 3, [6] * 3]


def test_hindsight_takes_goals_from_the_rows_own_member():
    mixed = mixture((walk(relive.Buffer(9)), 1), (walk(relive.Buffer(9), start=50), 1))
    batch = mixed.sample(20, hindsight=relive.Hindsight(sparse, strategy="final", ratio=1))
    assert (batch.obs["desired_goal"][:, 0] == 3 + 50 * batch.source).all()


def test_members_on_a_device_give_what_those_on_the_host_give():
    def draw(device):
        members = filled(9, device=device, sampler=relive.Prioritized()), filled(20, device=device)
        return mixture((members[0], 1), (members[1], 2)).sample_sequences(7, 3)

    assert_same(on_host(draw(DEVICE)), draw(None))


def test_a_copy_resumes_exactly():
    mixed = mixture((filled(9, sampler=relive.Shuffled()), 1), (filled(20), 2))
    mixed.sample(5)
    twin = copy.deepcopy(mixed)
    assert [mixed.sample(7) for _ in range(9)] == [twin.sample(7) for _ in range(9)]


def test_bad_mixtures_are_named():
    for shares, message in [
        ((-1, 2), "the share of 'm0' .* from 0 to"),
        ((0, 0), "needs a member whose share is more than 0"),
        ((np.nan, 1), "the share of 'm0' must be a finite number"),
        ((), "needs a member whose share is more than 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            mixture(*((filled(3), share) for share in shares))
    late = relive.Buffer(3)
    mixed = mixture((filled(3), 99), (late, 1))
    with pytest.raises(relive.NotEnoughData, match="'m1' is empty"):
        mixed.sample(1)
    late.add(0.0, [0, 0], 0, 0.0, False, False)
    with pytest.raises(relive.SchemaError, match=r"action: .* int64 and int64\[2\]"):
        mixed.sample(1)
    with pytest.raises(ValueError, match="different devices"):
        mixture((filled(3), 1), (filled(3, device=DEVICE), 1))
    with pytest.raises(ValueError, match="beta= needs a member with priorities"):
        mixture((filled(3), 1)).sample(1, beta=1)
    with pytest.raises(TypeError, match="buffer and its share"):
        mixture(filled(3))


def test_a_newcomer_s_mistakes_name_their_cure():
    buffer, env = filled(9), gym.make("CartPole-v1")
    for mistake, cure in [
        (lambda: relive.Mixture([buffer, buffer]), "must be a dict"),
        (
            lambda: record(env, relive.Mixture({"a": (buffer, 1)})),
            "got a Mixture: record into one of its members",
        ),
        (lambda: record(env, (buffer, "report")), "got a tuple: unpack"),
        (lambda: buffer.sample(1).to("cpu"), "no 'to': to_torch"),
        (lambda: from_minari("no/such-v0"), "was not found.*minari list local"),
    ]:
        with pytest.raises((TypeError, AttributeError, FileNotFoundError), match=cure):
            mistake()


@pytest.mark.parametrize("sampler", [relive.Shuffled(), relive.Prioritized()])
def test_a_refused_draw_changes_no_member_and_not_the_mixture(sampler):
    def mixture():
        first, second = filled(90, 64, sampler=sampler), filled(3, sampler=relive.Uniform(False))
        return first, relive.Mixture({"demos": (first, 1), "online": (second, 1)}, seed=0)

    (first, refused), (_, twin) = mixture(), mixture()
    assert refused.sample(5) == twin.sample(5)
    before = first.stats()
    for size in (32, 200):  # within the pass, and past its end
        with pytest.raises(relive.NotEnoughData, match="member 'online'"):
            refused.sample(size)
    assert first.stats() == before
    assert [refused.sample(5) for _ in range(30)] == [twin.sample(5) for _ in range(30)]


def test_a_transform_may_return_its_rewards_in_any_layout():
    buffer = relive.Buffer(4)
    buffer.add(0, 0, [1.0, 2.0, 3.0], 1, True, False)
    batch = relive.Mixture({"a": (buffer, 1), "b": (buffer, 1)}).sample(
        8, reward_transform=lambda rewards: rewards[:, [2, 1, 0]]
    )
    assert batch.reward.tolist() == [[3, 2, 1]] * 8


def test_a_mixtures_ids_and_its_members_are_not_taken_for_each_other():
    members = [filled(90, 64, sampler=relive.Prioritized()) for _ in range(2)]
    mixture = relive.Mixture({"a": (members[0], 1), "b": (members[1], 1)}, seed=0)
    batch = mixture.sample(8)
    with pytest.raises(ValueError, match=r"batch\.local_id is for the members"):
        mixture.update_priorities(batch.local_id, np.ones(8))
    with pytest.raises(ValueError, match="was never issued"):
        members[0].update_priorities(batch.id, np.ones(8))
    assert mixture.update_priorities(batch.id.astype(np.int32), np.ones(8)) == 8


@pytest.mark.parametrize(
    "options", [{"align": "arrival"}, {"n_step": 3, "reward_transform": np.sign}]
)
def test_sequences_take_every_option(options):
    member, options = varied_buffer(), options | {"burn_in": 1, "gamma": 0.5}
    batch = mixture((member, 1)).sample_sequences(40, 3, **options)
    anchors = batch.local_id[:, 1].copy()
    anchors[anchors < 0] = batch.local_id[anchors < 0, 2]  # the step after a front row
    expected = member.get_sequences(anchors, 3, **options)
    assert ((batch.id == -1) == (expected.id == -1)).all()
    keys = expected.keys() - {"id", "anchor_id", "weight"}
    assert_same({key: batch[key] for key in keys}, {key: expected[key] for key in keys})
