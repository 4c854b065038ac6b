"""Says whether a client's real parser takes each reply on its input. Run with the client on PYTHONPATH."""

import json
import sys


def prime_rl(reply):
    from renderers.client import _parse_completion_logprobs, parse_generate_response

    (choice,) = parse_generate_response(json.dumps(reply).encode())["choices"]
    _parse_completion_logprobs(choice, choice["token_ids"])


def trl(reply):
    from trl.generation.vllm_client import parse_logprobs

    parse_logprobs([choice["logprobs"] for choice in reply["choices"]])


def takes(parser, reply):
    try:
        parser(reply)
    except ImportError:
        raise
    except Exception:
        return False
    return True


if __name__ == "__main__":
    print(json.dumps([takes(globals()[sys.argv[1]], reply) for reply in json.load(sys.stdin)]))
