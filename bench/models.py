"""Runs Hugging Face models at their real sizes, with random weights in bf16, through the `torch.compile` back end.

    python3 bench/models.py [TASK]... [--jobs N] [--timeout SECONDS] [--budget SECONDS] [--no-tune]

llama llama_8b qwen3 qwen3_moe gpt2 bert vit are checked against PyTorch, with nothing left to it.
decode                     also times a Qwen3-0.6B step at batch 1, with a static cache of 1024 that starts half full.
decode_int4                the same with each layer's weights in 4 bits, and a scale for each 128 of them.
decode_8b                  the same with a model of the size of Llama 3 8B.
decode_moe                 the same with four layers of Qwen3-30B-A3B, and with a token drawn from the top 50.
encode                     also times BERT-base on 32 sequences of 128 tokens, with no padding.

A result is right if it is as close to the model in f32 as the yardstick demands. Times are the yardstick's: replays
of a CUDA graph, in turns with each peer. Each task is a process with an empty cache, and its log is in --out.
"""

import argparse
import copy
import faulthandler
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from suite import BENCH, run

QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MOE = {"hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 4}
DECODER = {"num_key_value_heads": 8, "tie_word_embeddings": True}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
# Llama 3.2 1B and 3 8B, Qwen3 0.6B, a part of Qwen3 30B-A3B, GPT-2 124M, BERT-base and ViT-B/16.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", LLAMA | DECODER | {"vocab_size": 128256}),
    "llama_8b": ("LlamaForCausalLM", LLAMA_8B | {"num_key_value_heads": 8, "vocab_size": 128256}),
    "qwen3": ("Qwen3ForCausalLM", QWEN3 | DECODER | {"vocab_size": 151936, "head_dim": 128}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", MOE | EXPERTS | {"vocab_size": 151936, "head_dim": 128}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "bert": ("BertModel", {}),
    "vit": ("ViTModel", {}),
}
TIMED = {
    "decode": "qwen3",
    "decode_int4": "qwen3",
    "decode_8b": "llama_8b",
    "decode_moe": "qwen3_moe",
    "encode": "bert",
}
MODES = {"max-autotune": "max-autotune-no-cudagraphs", "compile": "default"}
CACHE, FILLED, TOP = 1024, 512, 50
# Marks the lines of a task's log that are results.
RESULT = "result: "

Call = Callable[[], Any]


def sampling(model: Any, noise: Any) -> Callable[..., Any]:
    """A step that gives the top scores, which are judged, and the token that `noise` draws from them."""

    def step(**inputs: Any) -> Any:
        scores, likeliest = model(**inputs).logits[:, 0].topk(TOP)
        return scores, likeliest.gather(-1, (scores.float().softmax(-1) / noise).argmax(-1, keepdim=True))

    return step


def caller(task: str, args: argparse.Namespace) -> Callable[[Callable[[Any], Any], bool], Call]:
    """Makes calls of one model on the same inputs, given how to compile it and whether to widen it to f32."""
    import int4
    import torch
    import transformers

    kind, sizes = MODELS[TIMED.get(task, task)]
    architecture = getattr(transformers, kind)
    config = architecture.config_class(**sizes | ({"num_hidden_layers": args.layers} if args.layers else {}))
    with torch.device(args.device):
        model = architecture(config).to(torch.bfloat16).eval().requires_grad_(False)
        if task == "decode_int4":
            int4.quantize(model.model)
        noise = torch.empty(1, TOP).exponential_() if task == "decode_moe" else None
        task = "decode" if task.startswith("decode") else task
        tokens = torch.randint(0, 30000, {"decode": (1, FILLED + 1), "encode": (32, 128)}.get(task, (2, 64)))
        mask = (torch.arange(64) < torch.tensor([[64], [50]])).long()
        pixels = torch.randn(2, 3, 224, 224).bfloat16()

    def make(compile: Callable[[Any], Any], wide: bool) -> Call:
        own = copy.deepcopy(model).float() if wide else model
        inputs: dict[str, Any] = {"input_ids": tokens}
        if task == "vit":
            inputs = {"pixel_values": pixels.to(own.dtype)}
        elif task == "decode":
            cache = transformers.StaticCache(config, max_cache_len=CACHE)
            own(tokens[:, :FILLED], past_key_values=cache, logits_to_keep=1)
            inputs = {"input_ids": tokens[:, FILLED:].clone(), "past_key_values": cache}
        elif task != "encode":
            inputs |= {"attention_mask": mask, "use_cache": False}
        compiled = compile(own if noise is None else sampling(own, noise))
        return lambda: compiled(**inputs)[0]

    return make


def perform(task: str, args: argparse.Namespace) -> int:
    logging.basicConfig(format="%(relativeCreated)7.0f ms %(message)s")
    (log := logging.getLogger("superopt")).setLevel(logging.INFO)
    # A task that is about to be killed says where it is.
    faulthandler.dump_traceback_later(0.95 * args.timeout)
    import torch

    sys.path.append(str(BENCH / "yardstick"))
    import graph_torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    make = caller(task, args)
    log.info("the model is built")
    exact, eager = (make(lambda model: model, wide)() for wide in (True, False))
    # The search's own process needs the memory that the copy in f32 had.
    torch.cuda.empty_cache()
    log.info("it has run in PyTorch")

    def first_call(name: str, **how: Any) -> tuple[Call, str | None]:
        call = make(lambda model: torch.compile(model, fullgraph=True, dynamic=False, **how), False)
        start, got = time.monotonic(), call()
        seconds, wrong = time.monotonic() - start, graph_torch.excess(got, exact.double(), allowed)
        errors = [graph_torch.errors(result, exact.double())[0] for result in (got, eager)]
        verdict = f"WRONG, {wrong}" if wrong else f"right, error {errors[0]:.1e} and eager {errors[1]:.1e}"
        print(f"{RESULT}{name} compiled in {seconds:.0f} s: {verdict}", flush=True)
        return call, wrong

    allowed = graph_torch.allowed_errors(eager, exact.double())
    engine = "emulator" if args.device == "cpu" else args.device
    options = {"device": engine, "fallback": False, "budget": args.budget, "tune": not args.no_tune}
    ours, wrong = first_call("superopt", backend="superopt", options=options)
    if task in TIMED and not wrong and engine != "emulator":
        import timing

        timer = timing.capture(ours, [()])
        print(f"{RESULT}superopt alone {timing.race({'superopt': timer}, rounds=3)['superopt']:.0f} us", flush=True)
        for peer in args.peers:
            theirs = first_call(peer, mode=MODES[peer])[0] if peer in MODES else make(lambda model: model, False)
            us, peer_us = timing.race({"superopt": timer, peer: timing.capture(theirs, [()])}).values()
            print(f"{RESULT}superopt {us:.0f} us, {peer} {peer_us:.0f} us: {peer_us / us:.2f}x", flush=True)
    return 1 if wrong else 0


def supervise(task: str, args: argparse.Namespace) -> bool:
    log = args.out / f"{task}.log"
    failure = run([sys.executable, __file__, *sys.argv[1:], "--perform", task], log, args.timeout)
    lines = [
        line.removeprefix(RESULT) for line in log.read_text(errors="replace").splitlines() if line.startswith(RESULT)
    ]
    print("\n".join(f"{task:12}{line}" for line in lines + [f"FAILED {failure}"] * bool(failure)), flush=True)
    return not failure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=[*MODELS, *TIMED])
    parser.add_argument("--out", type=Path, default=Path("out/models"))
    parser.add_argument("--jobs", type=int, default=1, help="checks to run at once; timed tasks always run alone")
    parser.add_argument("--timeout", type=float, default=500, help="seconds for each task")
    parser.add_argument("--budget", type=float, help="seconds for each of superopt's searches")
    parser.add_argument("--no-tune", action="store_true", help="let the cost model choose")
    parser.add_argument("--peers", nargs="*", choices=[*MODES, "eager"], default=["max-autotune"])
    parser.add_argument("--layers", type=int, help="fewer than the real model has, for a quick look")
    parser.add_argument("--device", default="cuda", help="cpu runs the emulator, which is very slow at these sizes")
    parser.add_argument("--perform", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.perform:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["SUPEROPT_CACHE_DIR"] = cache
            return perform(args.perform, args)
    for task in set(args.tasks) - {*MODELS, *TIMED}:
        parser.error(f"there is no task {task}")
    args.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = list(pool.map(lambda task: supervise(task, args), [task for task in args.tasks if task in MODELS]))
    passed += [supervise(task, args) for task in args.tasks if task in TIMED]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
