# What five pull requests ask of a server, or what follows from them, and the clauses and schemas that check it.
# A test holds every name here to a clause or a schema that exists.

vime 16:
  Generate uses the given ids as they are: [shape.accepted, shape.prompt-ids, reference.prompt, generate-request]
  The output is a list of integer ids: [shape.schema, shape.vocabulary]
  There is one logprob for each id, in order: [logprobs.one-per-token, logprobs.labels]
  The finish reason tells a cut, an end and an abort apart: [finish.length, finish.stop, lifecycle.abort]
  Length and stops take effect: [finish.length, finish.stop-string, finish.stop-id]
  Temperature, filters and seed take effect:
    [sampling.distribution, sampling.top-p, sampling.top-k, sampling.filters-exact, sampling.seed-repeats]
  Routed experts come back when switched on: [routing.decodes]
  Their shape is (prompt + output - 1, layers, top k): [routing.shape]
  # The clauses above run on the miniatures. The three `qwen3-` entries need a GPU, and are unverified.
  All this holds for dense, MoE and replayed MoE models: [routing.replay]
  Generate accepts what render returns: [render.then-generate, render.image-generate, render.image-second-turn]

Megatron-LM 5276:
  Only the template decides whether earlier reasoning stays: [chat.earlier-reasoning, chat.tool-loop-reasoning]
  With ignore_eos, chat runs to the limit: [chat.ignore-eos, chat.finish-reason]
  Ids, logprobs and raw text are not on the choice: [chat.megatron-fields]
  Ids come only on request: [chat.ids-on-request]
  Raw text comes only on request: [chat.megatron-fields]
  Logprobs, epochs and evictions are always on the message: [megatron-chat-response-5276]
  Logprobs come on request, and the reply has OpenAI's shape: [chat.logprobs-on-request, chat-response]

aiperf 1113:
  An unstreamed reply is one JSON object: [shape.schema]
  One payload works on every generate server: [shape.accepted, dynamo-generate-response]  # on each frontend
  Ids are integers, never booleans, and may be none: [shape.schema]
  List lengths give the token counts: [shape.usage]
  A client's request_id is accepted, and the reply has one and a finish reason: [lifecycle.abort, shape.schema]
  n samples give n choices: [shape.choices, stream.choices]
  Negative ids are refused: [errors.token-ids]

# verl calls the engine in its own process. These clauses reach the same engine through HTTP, which only stands in.
verl 4411:
  rollout.mode=sync is an error: []  # verl refuses that setting before it reaches a server
  Concurrent requests each get their own whole reply: [isolation.load, isolation.own-tokens]
  With logprobs 0, the sampled token is scored: [logprobs.one-per-token]
  An abort says so: [lifecycle.abort, lifecycle.pause-abort]
  Generation works after sleep, wake and a cache reset: [lifecycle.sleep, lifecycle.reset-cache]

# One vLLM either generates or pools, so pooling is checked only behind a gateway that serves both.
vLLM 37287:
  Generate, pooling and responses keep their replies under the shared render layer: [render.served-prompt]
  Render gives the prompt ids of chat and completions: [render.routes-agree, render.served-prompt]
  Rendering needs no GPU: [render.server]
  Pooling validates a template sent in the request: [render.request-template]
  # Only for a function's call. Built-in tools need a tool server, and a model trained for them.
  Responses renders the turn after a built-in tool's call: [render.served-prompt]
