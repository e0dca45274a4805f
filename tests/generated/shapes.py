"""Random shapes: empty ones, every tail of a vector loop, and now and then more than a chunk."""

from hypothesis import strategies as st

# Around the chunk of 32768, a line of 4096 and a tile of 256 lines, and with whole int8 blocks.
LARGE = [
    (32769,),
    (65536 + 17,),
    (2, 32768 + 5),
    (9, 4097),
    (515, 67),
    (4100, 9),
    (270, 128),
    (3, 259, 43),
    (17, 33, 8, 8),
    (7400, 1, 3, 3),
]

_SIDES = st.sampled_from([2, 3, 1, 5, 4, 7, 2, 3, 1, 16, 17, 0])
_LENGTHS = st.integers(0, 200) | st.sampled_from([16, 64, 128])

small_shapes = st.one_of(
    st.tuples(_LENGTHS),
    st.tuples(_SIDES, _LENGTHS),
    st.tuples(_LENGTHS, _SIDES),
    st.lists(_SIDES, max_size=4).map(tuple),
    st.lists(_SIDES, min_size=3, max_size=4).map(tuple),
)


def shapes(large_in):
    """One in about `large_in` is large."""
    return st.integers(1, large_in).flatmap(
        lambda n: st.sampled_from(LARGE) if n == large_in else small_shapes
    )
