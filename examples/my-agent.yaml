# A client with two turns. The second is streamed, and extends the tokens of the first.
name: my-agent
version: "2.0"
calls:
  - name: turn1
    path: /inference/v1/generate
    body:
      token_ids: $prompt
      sampling_params: {max_tokens: 4, logprobs: 1}
    reads:
      - {field: "choices[].token_ids", breaks: raises, effect: KeyError}
  - name: turn2
    path: /inference/v1/generate
    body:
      token_ids: {$join: [$prompt, {$from: "turn1.choices[0].token_ids"}, $stop_id]}
      sampling_params: {max_tokens: 4, logprobs: 1}
      stream: true
      stream_options: {include_usage: true}
    reads:
      - {field: "choices[].logprobs.content", chunks: with_tokens, one_per: token, breaks: raises, effect: ValueError}
      - {field: "choices[].finish_reason", breaks: silent, effect: a cut turn counts as whole}
      - {field: usage.completion_tokens, chunks: last, breaks: silent, effect: the turn is not counted}
