"""Ways to spoil a manifest, and what a load may then say."""

from hypothesis import strategies as st

DAMAGE = (
    "the file (is (empty|cut short|damaged|inconsistent)|has been altered)|not a relive checkpoint"
)
NONSENSE = (
    "the (file|manifest) is inconsistent: .|a compressed frame is damaged"
    "|the file is damaged: .* is missing|the file has format version|not a relive checkpoint"
)


odd_numbers = st.sampled_from([-1, 0, 1, 2, 3, 29, 31, 2**31 - 1, 2**32, 2**63, 2**64, 0.5])
odd_values = st.recursive(
    odd_numbers | st.sampled_from([None, True, "", "uint8", "Uniform", float("nan")]),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.just("dict"), values),
    max_leaves=4,
)


def spoil(node, data):
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    if node[key] and isinstance(node[key], dict | list) and data.draw(st.integers(0, 5)):
        spoil(node[key], data)
    elif data.draw(st.integers(0, 5)):
        node[key] = data.draw(odd_values)
    else:
        del node[key]
