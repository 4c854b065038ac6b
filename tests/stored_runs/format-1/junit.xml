<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="vllm-conformance" time="11.400" tests="3" failures="0" errors="0" skipped="1">
    <testcase classname="logprobs" name="logprobs.rescoring" time="2.429" />
    <testcase classname="finish" name="finish.stop-id" time="0.852" />
    <testcase classname="finish" name="finish.min-tokens-alone" time="1.394">
      <skipped message="known: answer to a valid request: expected HTTP 200, observed HTTP 400: min_tokens must be less than or equal to max_tokens=16, got 17.   (generate)">`min_tokens` may be large while `max_tokens` is omitted.
answer to a valid request: expected HTTP 200, observed HTTP 400: min_tokens must be less than or equal to max_tokens=16, got 17.   (generate)
Seen in 1 of 2 replies.
Known fault min-tokens-refused: min_tokens above 16 is refused when max_tokens is omitted (vLLM &gt;=0.20).
curl -sg http://127.0.0.1:38651/inference/v1/generate -H 'Content-Type: application/json' -d '{"model":"mini-qwen3","token_ids":[790],"sampling_params":{"temperature":0.0,"top_p":1.0,"top_k":0,"min_p":0.0,"presence_penalty":0.0,"frequency_penalty":0.0,"repetition_penalty":1.0,"logprobs":0,"logit_bias":{"790":50.0,"503":100.0},"min_tokens":17,"stop_token_ids":[503]},"return_token_ids":true}'</skipped>
    </testcase>
  </testsuite>
</testsuites>