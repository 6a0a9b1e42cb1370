"""The dtypes between which casts are tested, and values at the edges of their ranges."""

DTYPES = ["?", "u1", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8"]
EDGES = [0, 1, -1, 2, 0.5, 0.1, 255, 300, 70_000, 2**24 + 1, 2**53 + 1, 2**63 - 1, 2**63, 1e39]
