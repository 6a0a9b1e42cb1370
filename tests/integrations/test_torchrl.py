"""TorchRL's own losses form the right targets from a batch in their layout."""

import numpy as np
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.modules import ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import DQNLoss, SACLoss, SoftUpdate

import relive

GAMMA = 0.5


def filled(actions, wrap=lambda obs: obs, **extras):
    """Past a wrap, with both kinds of end, and with unequal priorities."""
    rng, t = np.random.default_rng(0), np.arange(60)
    obs = rng.random((61, 3), np.float32)
    buffer = relive.Buffer(40, sampler=relive.Prioritized(), seed=0)
    step = wrap(obs[:-1]), actions, rng.random(60), wrap(obs[1:]), t % 7 == 6, t % 11 == 10
    buffer.extend(*step, priority=rng.random(60) + 0.1, **extras)
    return buffer


def dqn_loss(key="observation"):
    torch.manual_seed(0)
    network = torch.nn.Linear(3, 2)
    actor = QValueActor(network, in_keys=[key], action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical", loss_function="l2")
    loss.make_value_estimator(gamma=GAMMA)
    SoftUpdate(loss, tau=0.1)
    return network, loss


def squared_errors(network, batch):
    values = network(batch.obs).gather(-1, batch.action[..., None])[..., 0]
    return (values - relive.td_target(batch, network(batch.next_obs).amax(-1))).square()


@pytest.mark.parametrize("n_step", [1, 3])
def test_the_dqn_loss_has_our_targets_and_weights(n_step):
    network, loss = dqn_loss()
    batch = filled(np.arange(60) % 2).sample(200, n_step=n_step, gamma=GAMMA).to_torch()
    assert (batch.steps.unique().tolist(), batch.truncated.any()) == ([1, 2, 3][:n_step], True)
    result, expected = (
        loss(data := batch.to_tensordict(layout="torchrl")),
        squared_errors(network, batch),
    )
    torch.testing.assert_close(data["td_error"][:, 0], expected)
    torch.testing.assert_close(result["loss"], (expected * batch.weight).sum() / batch.weight.sum())
    assert torch.equal(data["index"], batch.id)


def test_the_dqn_loss_leaves_out_a_sequences_padding():
    network, loss = dqn_loss()
    batch = filled(np.arange(60) % 2).sample_sequences(20, 5, gamma=GAMMA, beta=0).to_torch()
    assert not batch.valid.all()
    result = loss(batch.to_tensordict(layout="torchrl"))
    torch.testing.assert_close(result["loss"], squared_errors(network, batch)[batch.valid].mean())


class Critic(torch.nn.Linear):
    """It ignores the action, so that the target doesn't depend on the actor's random one."""

    def forward(self, obs, action):
        return super().forward(obs) + 0 * action


@pytest.mark.parametrize("n_step", [1, 3])
def test_the_sac_loss_has_our_targets(n_step):
    torch.manual_seed(0)
    head = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
    keys = ["loc", "scale"]
    actor = ProbabilisticActor(
        TensorDictModule(head, ["observation"], keys), keys, distribution_class=TanhNormal
    )
    critic = Critic(3, 1)
    operator = ValueOperator(critic, in_keys=["observation", "action"])
    options = {"alpha_init": 1e-9, "fixed_alpha": True, "target_entropy": -1.0}
    loss = SACLoss(actor, [operator], num_qvalue_nets=1, **options)
    loss.make_value_estimator(gamma=GAMMA)
    SoftUpdate(loss, tau=0.1)

    buffer = filled(np.zeros((60, 1), np.float32))
    batch = buffer.sample(200, n_step=n_step, gamma=GAMMA).to_torch()
    result = loss(data := batch.to_tensordict(layout="torchrl"))
    target = relive.td_target(batch, critic(batch.next_obs, 0))
    errors = critic(batch.obs, 0)[:, 0] - target
    torch.testing.assert_close(data["td_error"], errors.abs(), atol=1e-5, rtol=1e-4)
    assert result["loss_actor"].isfinite()


def test_a_dict_s_keys_and_the_extras_take_their_places():
    masks = {"mask": np.zeros(60), "next_mask": np.ones(60)}
    batch = filled(np.arange(60) % 2, lambda obs: {"state": obs}, **masks).sample(4, gamma=GAMMA)
    data = batch.to_tensordict(layout="torchrl")
    assert set(data["next"].keys()) == {
        "state",
        "mask",
        "reward",
        "terminated",
        "truncated",
        "done",
    }
    assert (data["mask"].sum(), data["next", "mask"].sum()) == (0, 4)
    assert dqn_loss("state")[1](data)["loss"] > 0
    with pytest.raises(relive.SchemaError, match="state: TorchRL's layout would have two arrays"):
        (batch | {"state": batch.reward}).to_tensordict(layout="torchrl")
    with pytest.raises(ValueError, match="layout must be one of"):
        batch.to_tensordict(layout="next")
