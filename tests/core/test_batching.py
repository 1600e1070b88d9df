from hypothesis import given
from hypothesis import strategies as st

from lens_binding.engine.batching import batches, longest_first


def lengths_by_batch(lengths, rows, ragged=True, repeated=False):
    found = batches(lengths, longest_first(lengths), lambda longest: rows, ragged, repeated)
    return [[lengths[index] for index in batch] for batch in found]


@given(st.lists(st.integers(1, 50)), st.integers(1, 9), st.booleans(), st.booleans())
def test_every_row_is_in_one_batch_that_fits(lengths, rows, ragged, repeated):
    found = lengths_by_batch(lengths, rows, ragged, repeated)
    assert [length for batch in found for length in batch] == sorted(lengths, reverse=True)
    assert all(len(batch) <= rows and (ragged or len(set(batch)) == 1) for batch in found)


def test_short_rows_are_padded_only_where_another_batch_would_cost_more():
    lengths = [100, 90, 20, 18]
    assert lengths_by_batch(lengths, 8) == [[100, 90], [20, 18]]
    assert lengths_by_batch(lengths, 80) == [lengths]
    assert lengths_by_batch(lengths, 8, repeated=True) == [lengths]
