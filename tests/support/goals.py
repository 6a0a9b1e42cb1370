"""A walk along a line, toward a goal. Released pickles name `reached` and `sparse`: they stay."""

import relive


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=-1)


def sparse(achieved, desired, info):
    return reached(achieved, desired, info) - 1.0


def walk(buffer, start=0, goal=9, end=(False, True), flat=False, **options):
    """Three steps from `start`."""

    def obs(at):
        return [7.0, at, goal] if flat else {"achieved_goal": [at], "desired_goal": [goal]}

    for at in range(start, start + 3):
        flags = end if at == start + 2 else (False, False)
        buffer.add(obs(at), 0, -1, obs(at + 1), *flags, cost=0.25, **options)
    return buffer


def relabel(buffer, id, n_step=1, count=200, reward_fn=sparse, **options):
    hindsight = relive.Hindsight(reward_fn, **{"ratio": 1, **options})
    return buffer.get([id] * count, n_step=n_step, gamma=0.5, hindsight=hindsight)
