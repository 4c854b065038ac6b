import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_conformance.wire.strict_json import MAX_DEPTH, loads

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text()
documents = st.recursive(
    scalars | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(deadline=None)
@given(documents)
def test_valid_json_is_unchanged(document):
    text = json.dumps(document, ensure_ascii=False)
    assert repr(loads(text)) == repr(loads(text.encode())) == repr(document)


@pytest.mark.parametrize("text", ['{"a:b": "\\u003A:"}', '"\\ud800"', "[-0, -0.0, 1e-999, 1.0, 0.1234567890123456789]"])
def test_odd_but_valid_json_reads_as_in_python(text):
    assert repr(loads(text)) == repr(json.loads(text))


def test_deepest_allowed_nesting():
    assert loads("[" * MAX_DEPTH + "1" + "]" * MAX_DEPTH)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ('{"logprob": NaN}', "NaN is not a JSON number"),
        ("[Infinity]", "Infinity is not"),
        ("[-Infinity]", "-Infinity is not"),
        ("-1e999", "-1e999 overflows"),
        ("1.5E+400", "overflows"),
        ("1.0000000000000001e400", "overflows"),
        (str(2**64), "does not fit in 64 bits"),
        (str(-(2**63) - 1), "does not fit in 64 bits"),
        pytest.param("9" * 5000, r"9\.\.\. does not fit", id="5000 digits"),
        ('[{"a": 1, "b": 2, "b": 2}]', 'duplicate key "b"'),
        ('{"a": 1, "a": "\\u003a"}', 'duplicate key "a"'),
        ('{"a": 1, "\\u0061": 1}', 'duplicate key "a"'),
        (b'"\xff"', "invalid UTF-8 at byte 1"),
        (b'"\xed\xa0\x80"', "invalid UTF-8"),
        ("{}".encode("utf-16-le"), "invalid JSON"),
        pytest.param("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "too deep", id="one level too deep"),
        pytest.param('{"a":' * 100_000, "too deep", id="deeper than the stack"),
        (b"", "invalid JSON at character 0"),
        ("{} {}", "invalid JSON at character 3"),
    ],
)
def test_refusal_names_its_cause(raw, cause):
    with pytest.raises(ValueError, match=cause):
        loads(raw)
