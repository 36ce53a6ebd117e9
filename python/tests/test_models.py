"""Whole models through the back end, with nothing left to PyTorch."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 50, "max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 1}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT, initializer_range=0.2)),
    "bert": lambda: hf.BertModel(hf.BertConfig(**TEXT, initializer_range=0.2)),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**SIZES, image_size=8, patch_size=4, initializer_range=0.2)
    ),
}


def tokens():
    mask = torch.ones(2, 7, dtype=torch.int64)
    mask[1, 5:] = 0
    return {"input_ids": torch.randint(0, 50, (2, 7)), "attention_mask": mask}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_is_one_region(compiled, caplog, name):
    model = MODELS[name]().eval()
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8)} if name == "vit" else tokens()
    assert_close(compiled(model)(**inputs)[0], model(**inputs)[0], rtol=1e-4, atol=1e-4)
    assert "region 1" in caplog.text and "region 2" not in caplog.text


@torch.no_grad()
def test_decoding_with_a_static_cache_compiles_once(compiled, caplog):
    model, prompt = MODELS["qwen3"]().eval().requires_grad_(False), torch.randint(0, 50, (1, 6))
    ours, theirs = (hf.StaticCache(model.config, max_cache_len=16) for _ in range(2))
    for cache in (ours, theirs):
        model(prompt[:, :3], past_key_values=cache)
    step = compiled(model)
    for token in prompt[0, 3:]:
        token = token.clone().view(1, 1)
        assert_close(
            step(token, past_key_values=ours).logits, model(token, past_key_values=theirs).logits, rtol=1e-4, atol=1e-4
        )
    assert_close([layer.keys for layer in ours.layers], [layer.keys for layer in theirs.layers], rtol=1e-4, atol=1e-4)
    assert caplog.text.count("forward graph") == 1


@torch.no_grad()
def test_a_step_of_a_mixture_of_experts_is_one_region_with_its_sampling(compiled, caplog):
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 1}
    # Only in bf16 does the model use PyTorch's grouped product when it is traced.
    model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**DECODER | experts)).bfloat16().eval().requires_grad_(False)
    prompt, noise = torch.randint(0, 50, (1, 4)), torch.empty(1, 5).exponential_()
    ours, theirs = (hf.StaticCache(model.config, max_cache_len=8) for _ in range(2))
    for cache in (ours, theirs):
        model(prompt[:, :3], past_key_values=cache)

    def step(token, cache):
        scores, likeliest = model(token, past_key_values=cache).logits[:, 0].topk(5)
        return scores, likeliest.gather(-1, (scores.softmax(-1) / noise).argmax(-1, keepdim=True))

    token = prompt[:, 3:].clone()
    assert_close(compiled(step, budget=0)(token, ours), step(token, theirs), rtol=2e-2, atol=0)
    assert "region 1" in caplog.text and "region 2" not in caplog.text


@torch.no_grad()
def test_a_growing_cache_needs_no_build_for_each_length(compiled, caplog):
    model, prompt = MODELS["llama"]().eval(), torch.randint(0, 50, (1, 13))
    ours, theirs = (model(prompt[:, :9]).past_key_values for _ in range(2))
    for layer in ours.layers:
        for tensor in (layer.keys, layer.values):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
    step = compiled(model, budget=0)
    for token in prompt[0, 9:]:
        token = token.clone().view(1, 1)
        assert_close(
            step(token, past_key_values=ours).logits, model(token, past_key_values=theirs).logits, rtol=1e-4, atol=1e-4
        )
    assert caplog.text.count("forward graph") == 1


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_training_step_gives_the_gradients_of_pytorch(compiled, caplog, name):
    config = MODELS[name]().config
    config.num_hidden_layers = 1
    model, ids = hf.AutoModelForCausalLM.from_config(config).eval(), tokens()["input_ids"][:1]

    def step(function):
        loss = function(ids, labels=ids, use_cache=False).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    model.loss_type = "ForCausalLM"
    assert_close(step(compiled(model, budget=0)), step(model), rtol=1e-4, atol=1e-5)
    assert "backward graph" in caplog.text


@pytest.mark.parametrize(("cache", "builds"), [("static", 2), ("dynamic", 3)])
def test_generate_builds_for_the_prompt_and_for_all_steps(engine, caplog, cache, builds):
    config = hf.Qwen3Config(**DECODER | {"num_hidden_layers": 1, "eos_token_id": None})
    model, prompt = hf.Qwen3ForCausalLM(config).eval().requires_grad_(False), torch.randint(0, 50, (1, 5))
    how = {"max_new_tokens": 14, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    wanted = model.generate(prompt, **how)
    model.compile(backend="superopt", options={"device": engine, "fallback": False, "tune": False, "budget": 0})
    assert model.generate(prompt, **how).tolist() == wanted.tolist()
    assert caplog.text.count("forward graph") == builds
