import base64
import contextlib
import io
import pickle

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, integer_dtypes, unsigned_integer_dtypes

from vllm_conformance.wire.routing import decode_routing

ROUTING = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def encoded(content):
    return base64.b64encode(content).decode()


@pytest.mark.parametrize("array", [ROUTING, ROUTING.astype(">u2"), np.asfortranarray(ROUTING)])
def test_the_header_gives_dtype_and_order(array):
    assert decode_routing(encoded(npy(array))).tolist() == ROUTING.tolist()


@pytest.mark.parametrize(
    "value",
    [
        None,
        ROUTING.tolist(),
        "not base64!",
        encoded(pickle.dumps(ROUTING)),
        encoded(npy(ROUTING.astype(object))),
        encoded(npy(ROUTING.astype(float))),
        encoded(npy(ROUTING[0])),
        encoded(npy(ROUTING)[:-1]),
        encoded(npy(ROUTING).replace(b"(2, 3, 4), }" + b" " * 18, b"(2000000000, 3000000000, 4), }")),
    ],
    ids=range(9),
)
def test_corrupt_routing_is_refused_and_never_unpickled(value, monkeypatch):
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(ValueError, match=r"null|JSON|npy|shape"):
        decode_routing(value)


@seed(1)
@settings(database=None, deadline=None)
@given(
    arrays(
        integer_dtypes(sizes=(8, 16, 32)) | unsigned_integer_dtypes(sizes=(8, 16, 32)),
        array_shapes(min_dims=3, max_dims=3),
    ),
    st.booleans(),
)
def test_whatever_numpy_saves_comes_back(array, fortran):
    assert decode_routing(encoded(npy(np.asfortranarray(array) if fortran else array))).tolist() == array.tolist()


@seed(2)
@settings(database=None, deadline=None, max_examples=300)
@given(st.integers(0, len(npy(ROUTING)) - 1), st.binary(min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_three_axes_or_a_value_error(place, damage):
    content = bytearray(npy(ROUTING))
    content[place : place + len(damage)] = damage
    with contextlib.suppress(ValueError):
        assert decode_routing(encoded(content)).ndim == 3
