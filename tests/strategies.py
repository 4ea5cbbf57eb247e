"""What the property tests share."""

import math

import pytest

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies


def quick(examples):
    return hypothesis.settings(
        max_examples=examples, derandomize=True, deadline=None, database=None
    )


shapes = st.lists(st.sampled_from([1, 2, 3, 15, 16, 17, 127, 129, 300]), min_size=1, max_size=4)
shapes = shapes.filter(lambda shape: math.prod(shape) < 50_000).map(tuple)
