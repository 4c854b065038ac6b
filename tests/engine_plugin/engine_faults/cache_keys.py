"""Faults in the prefix cache's key."""

from . import plants


def _hashing(wrap, change):
    """`change` takes a block's parent, tokens and extra keys, and returns what is hashed in their place."""
    from vllm.v1.core import kv_cache_utils

    @wrap(kv_cache_utils, "hash_block_tokens")
    def hashed(original, function, parent, tokens, extra=None):
        return original(function, *change(parent, list(tokens), extra))


@plants("isolation.cache-key", kind=13)
def block_hash_without_its_parent(wrap):
    _hashing(wrap, lambda parent, tokens, extra: (None, tokens, extra))


@plants("isolation.cache-key", kind=13)
def block_hash_of_the_first_half(wrap):
    _hashing(wrap, lambda parent, tokens, extra: (parent, tokens[: len(tokens) // 2], extra))


@plants("isolation.cache-key", kind=13, extended=True)
def block_hash_without_the_first_token(wrap):
    _hashing(wrap, lambda parent, tokens, extra: (parent, tokens[1:], extra))


@plants("isolation.cache-key", kind=13, extended=True)
def block_hash_blind_to_order(wrap):
    _hashing(wrap, lambda parent, tokens, extra: (parent, sorted(tokens), extra))


@plants("isolation.cache-key", kind=13, extended=True)
def block_hash_of_the_low_byte(wrap):
    _hashing(wrap, lambda parent, tokens, extra: (parent, [each % 256 for each in tokens], extra))


@plants("isolation.cache-key", kind=13, extended=True)
def only_the_first_block_is_hashed(wrap):
    _hashing(wrap, lambda parent, tokens, extra: (parent, [] if parent else tokens, extra))


@plants("isolation.cache-salt", kind=13)
def salt_left_out_of_the_key(wrap):
    _hashing(wrap, lambda parent, tokens, extra: (parent, tokens, None))


@plants("isolation.cache-salt", kind=13, extended=True)
def salt_cut_to_sixteen_characters(wrap):
    _hashing(wrap, lambda parent, tokens, extra: (parent, tokens, extra and (str(extra)[:32],)))
