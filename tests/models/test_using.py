"""A packed model is an ordinary one to transformers, PyTorch and PEFT."""

import copy
import pickle
import runpy

import pytest

import ferrule
from ferrule.checkpoint.files import hub
from tests.models.support import TOKENS, dequantized, error, load, logits, torch
from tests.support import ROOT, missing, need

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["llama", "qwen3_moe"])
def folder(request, quantized):
    return quantized(request.param, "nvfp4", servers_only=True)


def test_generate_gives_the_dequantized_models_tokens(folder, tmp_path):
    options = {"max_new_tokens": 5, "do_sample": False}
    with torch.inference_mode():
        actual = load(folder).generate(TOKENS, **options)

    assert torch.equal(actual, dequantized(folder, tmp_path).generate(TOKENS, **options))


def test_it_compiles_to_one_graph(folder):
    model = load(folder)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")

    assert error(logits(compiled), logits(model)) < 1e-5


def test_casts_leave_codes_and_scales_alone(folder):
    model = load(folder)
    before, expected = dict(model.named_buffers()), logits(model)
    packed = [name for name in before if "rotary" not in name]

    for cast, dtype in [(model.half, torch.float16), (model.bfloat16, torch.bfloat16)]:
        assert cast()(TOKENS).logits.dtype == model.dtype == dtype
        assert error(logits(model), expected) < 0.1
    model.float().to("cpu", torch.float16)

    assert packed and all(model.get_buffer(name) is before[name] for name in packed)
    assert all(buffer.is_meta for buffer in model.to("meta").buffers())


def test_a_dtype_reaches_every_plain_weight(quantized):
    model = load(quantized("llava"), dtype=torch.bfloat16)

    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model(TOKENS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("assign", [False, True])
def test_copies_and_state_dicts_carry_the_weights(folder, assign):
    model = load(folder)
    expected, twin = logits(model), copy.deepcopy(model)
    for tensor in twin.state_dict().values():
        tensor.fill_(1)
    assert error(logits(twin), expected) > 0.5

    twin.load_state_dict(model.state_dict(), assign=assign)

    assert torch.equal(logits(twin), expected)


def test_it_can_be_pickled(folder):
    model = load(folder)

    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


def test_its_own_save_pretrained_names_ferrules(quantized, plain, tmp_path):
    model = load(quantized())

    for owner in (model, model.model):
        with pytest.raises(ferrule.Error, match=r"call ferrule\.save_pretrained"):
            owner.save_pretrained(tmp_path)
    with pytest.raises(ferrule.Error, match="no packed weights"):
        ferrule.save_pretrained(load(plain("llama")), tmp_path)

    assert not [*tmp_path.iterdir()]


def test_a_recipe_in_the_place_of_the_class_is_named(plain):
    with pytest.raises(ferrule.Error, match="pass a recipe as recipe="):
        load(plain("llama"), "nvfp4")


def with_lora(model, **options):
    peft = need("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["q_proj", "o_proj"], "use_dora": True}, {"target_modules": "all-linear"}],
    ids=["dora", "all-linear"],
)
def test_adapters_get_the_gradients_that_they_would_on_the_dequantized_model(
    folder, tmp_path, options
):
    packed = with_lora(load(folder), **options).train()
    packed.gradient_checkpointing_enable()
    names = [
        name for name, module in packed.base_model.model.named_modules() if hasattr(module, "r")
    ]
    plain = with_lora(dequantized(folder, tmp_path), **options | {"target_modules": names})
    plain.load_state_dict(
        {n: t for n, t in packed.state_dict().items() if "lora" in n}, strict=False
    )

    for model in (packed, plain):
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()

    trained = {name: p for name, p in packed.named_parameters() if p.requires_grad}
    assert len(trained) >= 6
    assert all(error(p.grad, plain.get_parameter(n).grad) < 1e-3 for n, p in trained.items())


def test_dequantized_weights_train_unless_they_are_under_an_adapter(quantized):
    plain, adapted = load(quantized()), with_lora(load(quantized()), target_modules=["q_proj"])

    plain.dequantize()
    adapted.dequantize()

    assert all(parameter.requires_grad for parameter in plain.parameters())
    assert all(p.requires_grad == ("lora" in name) for name, p in adapted.named_parameters())


def test_an_adapter_is_saved_alone_and_merges_only_once_the_model_is_dequantized(
    quantized, tmp_path
):
    model = with_lora(load(quantized()), target_modules="all-linear")
    expected = logits(model)
    model.save_pretrained(tmp_path)

    for safe in (False, True):
        with pytest.raises(ferrule.Error, match="call dequantize"):
            model.merge_adapter(safe_merge=safe)
    assert torch.equal(logits(model), expected)
    again = need("peft").PeftModel.from_pretrained(load(quantized()), tmp_path)
    again.dequantize()

    assert error(logits(again.merge_and_unload()), expected) < 1e-4


def test_the_lora_example_lowers_the_loss_of_smollm2_and_a_pipeline_runs_it():
    need("peft")
    try:
        hub.fetch(SMOLLM)
    except ferrule.CheckpointError:
        missing(f"the model {SMOLLM}")
    example = runpy.run_path(str(ROOT / "examples/lora_nvfp4.py"))

    model, losses = example["train"](steps=3)
    chat = need("transformers").pipeline(
        "text-generation", model.unload(), tokenizer=example["tokenizer"]
    )
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = chat(question, max_new_tokens=10, do_sample=False)

    assert losses[-1] < 0.8 * losses[0]
    assert "Paris" in answer["generated_text"][-1]["content"]
