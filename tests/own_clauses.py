"""Two clauses as a user would write them. The first is the one that the manual begins with."""

import re

from vllm_conformance.resources import DATA_ROOT

PAGE = (DATA_ROOT / "docs" / "own-clauses.md").read_text()
RULE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
SCENARIO = '''
from hypothesis import strategies as st
from vllm_conformance import GREEDY, Request, clause, expect

def stops(target):
    word = target.words[0].id
    return st.just([Request("generate", [word], GREEDY | target.confining([word]) | {"stop_token_ids": [word]})])

@clause("acme.stop-is-kept", cases=stops)
def stop_is_kept(server, case):
    """The stop token is part of the output."""
    for completion in server.complete(case):
        expect(completion).equal("token ids", observed=completion.token_ids, expected=completion.request.prompt)
'''
