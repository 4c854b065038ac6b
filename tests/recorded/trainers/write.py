"""Has the trainers' own code write source.jsonl in their formats. README.md says how to run it."""

import asyncio
import json
import subprocess
import sys
import typing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import typing_extensions

HERE = Path(__file__).parent
RECIPES = HERE.parents[2] / "examples" / "export"
SOURCE = [json.loads(line) for line in (HERE / "source.jsonl").read_text().splitlines()]


def column(name):
    return [each[name] for each in SOURCE]


def export(recipe, name):
    code = (
        f"import runpy, write; write.allow_python_311(); runpy.run_path({str(RECIPES / recipe)!r}, run_name='__main__')"
    )
    subprocess.run([sys.executable, "-B", "-c", code, name, f"{name}.jsonl"], cwd=HERE, check=True)


def allow_python_311():
    typing.TypedDict = typing_extensions.TypedDict  # pydantic asks for it, in a module that SkyRL imports


def verl():
    from transformers import AutoTokenizer
    from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput, AgentLoopWorker
    from verl.utils.tensordict_utils import list_of_dict_to_tensordict

    outputs = [
        AgentLoopOutput(
            prompt_ids=each["prompt_token_ids"],
            response_ids=each["token_ids"],
            response_mask=each["loss_mask"],
            response_logprobs=each["logprobs"],
            routed_experts=np.array(each["routed_experts"]),
            metrics=AgentLoopMetrics(),
        )
        for each in SOURCE
    ]
    batch = list_of_dict_to_tensordict([each.as_dict() for each in outputs])
    torch.save({"tensordict": batch, "tags": [], "keys": [], "global_steps": 1}, HERE / "tq_batch.pt")
    export("from_verl.py", "tq_batch.pt")

    worker = object.__new__(AgentLoopWorker)  # Its constructor needs a cluster.
    worker.tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")  # only to pad
    worker.rollout_config = SimpleNamespace(prompt_length=40, response_length=32)
    worker.processor = worker.reward_loop_worker_handles = worker.mm_processor_kwargs = None
    worker.distillation_enabled = False
    worker._get_mm_processor_kwargs = lambda audios: {}
    padded = worker._postprocess(
        [asyncio.run(worker._agent_loop_postprocess(o, False, raw_prompt=[])) for o in outputs]
    )
    padded.save_to_disk(HERE / "gen_batch.dp")
    torch.save({name: tensor.clone() for name, tensor in padded.batch.items()}, HERE / "gen_batch.tensors.pt")
    export("from_verl.py", "gen_batch.dp")


def skyrl():
    allow_python_311()
    from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch, pad_training_input_batch
    from skyrl.train.dataset.preprocess import convert_prompts_responses_to_batch_tensors

    names = ("sequences", "attention_mask", "response_mask", "rewards", "loss_mask", "rollout_logprobs")
    tensors = convert_prompts_responses_to_batch_tensors(
        0,
        *map(column, ("prompt_token_ids", "token_ids", "logprobs", "loss_mask", "logprobs")),
        [np.array(each, np.uint8) for each in column("routed_experts")],
    )
    batch = TrainingInputBatch(dict(zip((*names, "rollout_expert_indices"), tensors, strict=False)))
    batch["action_log_probs"], batch.metadata = batch["rollout_logprobs"].clone(), {}
    batch = pad_training_input_batch(batch, 1)
    batch.save(HERE / "training_input.pkl")
    routing = [batch["rollout_expert_indices"][row].clone() for row in range(len(batch["sequences"]))]
    torch.save({**batch, "rollout_expert_indices": routing}, HERE / "training_input.tensors.pt")
    export("from_skyrl.py", "training_input.pkl")


def prime_rl():
    import orjson
    import verifiers.v1 as vf
    from verifiers.v1.episode import WireEpisode
    from verifiers.v1.graph import prepare_turn
    from verifiers.v1.trace import ModelCall, WireTrace
    from verifiers.v1.types import Response, TurnTokens

    def call(trace, messages, each, start, end):
        tokens = TurnTokens(
            prompt_ids=each["prompt_token_ids"] + each["token_ids"][:start],
            completion_ids=each["token_ids"][start:end],
            completion_logprobs=each["logprobs"][start:end],
        )
        answer = vf.AssistantMessage(content=f"answer {start}")
        response = Response(id="", created=0, model="", message=answer, finish_reason="length", tokens=tokens)
        node = prepare_turn(trace, messages).commit(response)
        sampling = {"temperature": 1.0, "max_completion_tokens": end - start, "extra_body": {"top_k": -1}}
        trace.calls.append(ModelCall(node=node, sampling=sampling, finish_reason="length"))
        return [*messages, answer]

    with (HERE / "traces.jsonl").open("wb") as file:
        for nth, each in enumerate(SOURCE):
            task = {"type": "Task", "data": {"idx": nth, "prompt": "question"}}
            trace = WireTrace(id=f"trace-{nth}", task=task, agent={"config": {}})
            messages, mask = [vf.UserMessage(content="question")], [*each["loss_mask"], 0]
            messages = call(trace, messages, each, 0, end := mask.index(0))
            if 1 in mask[end:]:
                messages.append(vf.ToolMessage(content="result", tool_call_id="1"))
                call(trace, messages, each, mask.index(1, end), len(each["token_ids"]))
            file.write(orjson.dumps(WireEpisode(task=task, traces=[trace]).to_record()) + b"\n")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
