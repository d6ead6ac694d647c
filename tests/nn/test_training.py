"""Modules that train in low precision, and converting plain PyTorch models to them."""

import copy
import functools
import io
import pickle

import numpy as np
import pytest

import ferrule
from ferrule.recipes import Delayed, Training
from tests.quant import reference
from tests.quant.cases import training_products
from tests.support import need

torch = need("torch")
nn = torch.nn
DELAYED = "fp8-delayed-training"


def perceptron(recipe=None, dropout=0.0, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(True), nn.Dropout(dropout), nn.Linear(96, 32))
    if recipe:
        ferrule.nn.convert(model, recipe, **options)
    return model


def steps(run, model, count=3):
    """The outputs and gradients of some steps, whose inputs grow."""
    found = []
    for step in range(count):
        torch.manual_seed(step)
        x = (torch.randn(2, 11, 64) * 3**step).requires_grad_()
        model.zero_grad()
        y = run(x)
        y.square().mean().backward()
        found += [y.detach(), x.grad, *(p.grad for p in model.parameters())]
    return found


@pytest.mark.parametrize("preset", ["mxfp8-training", "nvfp4-training"])
def test_a_layer_has_the_references_products(preset):
    layer = ferrule.nn.Linear(64, 32, recipe=preset, stochastic=False)
    x, dy, recipe = torch.randn(22, 64, requires_grad=True), torch.randn(22, 32), layer.recipe
    y = layer(x)
    y.backward(dy)

    arrays = [tensor.detach().numpy() for tensor in (x, layer.weight, dy)]
    wanted = training_products(*arrays, recipe.input, recipe.weight, recipe.grad, recipe.hadamard)
    for found, other in zip((y - layer.bias, x.grad, layer.weight.grad), wanted, strict=True):
        np.testing.assert_allclose(found.detach(), other, atol=1e-5)
    torch.testing.assert_close(layer.bias.grad, dy.sum(0))


def test_four_bit_gradients_are_rounded_by_pytorchs_generator():
    layer, x = ferrule.nn.Linear(64, 32, recipe="nvfp4-training"), torch.randn(32, 64)

    def gradient(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(layer(x).square().sum(), layer.weight)[0]

    assert torch.equal(gradient(1), gradient(1))
    assert not torch.equal(gradient(1), gradient(2))
    ferrule.nn.convert(layer, "nvfp4-training", stochastic=False)
    assert torch.equal(gradient(1), gradient(2))


def test_delayed_scaling_takes_its_scales_from_earlier_steps():
    recipe = Training(Delayed("e4m3", history_len=2), "mxfp8", Delayed("e5m2", history_len=4))
    layer = ferrule.nn.Linear(64, 32, bias=False, recipe=recipe).bfloat16().float()
    w = reference.quantize(layer.weight.detach().numpy(), "mx", "e4m3", colwise=True).values
    w_rowwise = reference.quantize(layer.weight.detach().numpy(), "mx", "e4m3").values
    states = {"e4m3": (1, np.zeros(2, np.float32)), "e5m2": (1, np.zeros(4, np.float32))}

    def rounded(tensor, element):
        values, (multiplier, history) = tensor.detach().numpy(), states[element]
        states[element] = reference.delayed_update(
            np.float32([multiplier]).reshape(1), history, reference.amax(values), element
        )
        return reference.quantize(values, "delayed", element, multiplier=multiplier).values

    for size in (1e-3, 9, 1e-2, 1e-2, 1):
        x, dy = (torch.randn(5, 64) * size).requires_grad_(), torch.randn(5, 32) * size
        with torch.no_grad():
            layer(x * 1000)  # It changes no state.
        y = layer(x)
        y.backward(dy)
        for found, wanted in (
            (y, rounded(x, "e4m3") @ w_rowwise.T),
            (x.grad, rounded(dy, "e5m2") @ w),
        ):
            np.testing.assert_allclose(found.detach(), wanted, atol=1e-5 * size)


def test_the_state_dict_keeps_its_keys_and_carries_the_state():
    model, file = perceptron(DELAYED), io.BytesIO()
    steps(model, model)
    torch.save(model.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    resumed, fresh, x = perceptron(DELAYED), perceptron(DELAYED), torch.randn(3, 64)
    resumed.load_state_dict(saved)

    assert [*saved] == [*perceptron().state_dict()]
    assert torch.equal(resumed(x), model(x))
    assert not torch.equal(fresh(x), model(x))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_scales_of_a_layer_that_ran_twice(reentrant):
    def twice(run):
        return lambda x: run(x) - run(x.flip(0) * 2)

    plain, model = perceptron(DELAYED), perceptron(DELAYED)
    repeat = functools.partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=reentrant)

    torch.testing.assert_close(steps(twice(repeat), model), steps(twice(plain), plain))


def test_checkpointing_with_overlapping_micro_batches_refuses_delayed_scales():
    model = perceptron(DELAYED)

    def forward(size):
        x = torch.randn(8, 64) * size
        return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum()

    first, second = forward(1), forward(3)
    first.backward()
    forward(9)
    with pytest.raises(ferrule.Error, match="micro-batches overlap"):
        second.backward()


@pytest.mark.parametrize(("recipe", "mode"), [("mxfp8", "train"), ("nvfp4", "qat")])
def test_a_checkpointed_model_compiles_to_one_graph(recipe, mode):
    plain, model = perceptron(recipe, mode=mode), perceptron(recipe, mode=mode)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run(x):
        return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)

    torch.testing.assert_close(steps(run, model), steps(plain, plain))


@pytest.mark.parametrize("preset", [DELAYED, "nvfp4-training"])
def test_a_model_in_eval_mode_trains_alike(preset):
    training, evaluating = perceptron(preset), perceptron(preset).eval()

    assert all(map(torch.equal, steps(training, training), steps(evaluating, evaluating)))


def test_a_frozen_layer_scales_by_the_current_maximum():
    frozen, x = perceptron(DELAYED).requires_grad_(False), torch.randn(3, 64) / 1000
    assert torch.equal(frozen(x), perceptron("fp8-training")(x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("preset", [DELAYED, "nvfp4-training"])
def test_activation_checkpointing_changes_nothing(preset, reentrant):
    checkpoint = need("torch.utils.checkpoint").checkpoint
    model, other = perceptron(preset, 0.5), perceptron(preset, 0.5)

    found = steps(lambda x: checkpoint(model, x, use_reentrant=reentrant), model)

    torch.testing.assert_close(found, steps(other, other), rtol=0, atol=0)


@pytest.mark.parametrize(("recipe", "mode"), [(DELAYED, "train"), ("nvfp4", "qat")])
def test_a_compiled_model_trains_alike(recipe, mode):
    torch.compiler.reset()
    model, other = perceptron(recipe, mode=mode), perceptron(recipe, mode=mode)

    found = steps(torch.compile(model, fullgraph=True), model)

    torch.testing.assert_close(found, steps(other, other), rtol=1e-4, atol=1e-5)


def test_a_compiled_layer_draws_a_new_seed_for_each_step():
    torch.compiler.reset()
    layer, x = ferrule.nn.Linear(64, 32, recipe="nvfp4-training"), torch.randn(22, 64)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager")

    first, second = (torch.autograd.grad(run(x).square().sum(), layer.weight)[0] for _ in range(2))

    assert 0 < (first - second).norm() < 0.5 * first.norm()


@pytest.mark.parametrize(("recipe", "mode"), [("mxfp8-training", "train"), ("mxfp8", "qat")])
def test_under_autocast_outputs_are_narrow_and_gradients_are_not(recipe, mode):
    model, plain = perceptron(recipe, mode=mode), perceptron()

    found, wanted = (steps(torch.autocast("cpu")(each), each, 1) for each in (model, plain))

    assert [t.dtype for t in found] == [t.dtype for t in wanted]
    assert all(0 < (a - b).norm() < 0.3 * b.norm() for a, b in zip(found, wanted, strict=True))


def test_the_report_says_what_was_left_and_why():
    class Own(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    model = nn.ModuleDict(
        {
            "fine": nn.Linear(64, 32),
            "odd": nn.Linear(64, 10),
            "wide": nn.Linear(64, 32, dtype=torch.float64),
            "own": Own(64, 32),
            "lazy": nn.LazyLinear(32),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(64, 32)),
            "head": nn.Linear(64, 32),
            "attention": nn.MultiheadAttention(64, 2),
            "embedding": nn.Embedding(4, 32),
        }
    )
    parameters = [*model.parameters()]

    report = ferrule.nn.convert(model, "mxfp8-training", ignore=["head", "tail"])

    assert report.converted == {"fine": "mxfp8-training"}
    assert type(model["fine"]) is ferrule.nn.Linear
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    reasons = {
        "odd": "10 features",
        "wide": "float64",
        "own": "a forward of its own",
        "lazy": "not initialized",
        "normed": "computed",
        "head": "ignore",
        "attention.out_proj": "never calls it",
        "embedding": "an embedding",
    }
    assert all(words in report.skipped[name] for name, words in reasons.items())
    assert "left alone: odd (it has 10 features, and mxfp8 needs a multiple of 32)" in str(report)
    assert report.warnings == ("the pattern tail in ignore matches no layer",)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("mxfp8", "fast"), "mode is expected to be 'train', 'qat' or 'packed'"),
        (("mxfp9",), "unknown recipe 'mxfp9'"),
        (("nvfp4-training", "qat"), "quantizes weights alone"),
        ((Delayed("e4m3"), "packed"), "no checkpoint holds"),
        (("mxfp8", "train", "*"), "no layer can be converted"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(arguments, words):
    model = perceptron()
    with pytest.raises(ferrule.Error, match=words):
        ferrule.nn.convert(model, *arguments)
    assert type(model[0]) is nn.Linear


def test_pytorchs_encoder_calls_its_converted_layers_when_it_evaluates():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 96, 0, batch_first=True), 1)
    ferrule.nn.convert(model, "nvfp4", "qat")
    x = torch.randn(2, 5, 64)

    trained = model(x)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), trained)


def test_packing_keeps_the_values_of_qat_and_fused_layers_share_their_scale():
    model = nn.ModuleDict({name: nn.Linear(64, 32) for name in ("q_proj", "k_proj", "o_proj")})
    model["k_proj"].weight.data *= 3
    x = torch.randn(3, 64)
    ferrule.nn.convert(model, "nvfp4", "qat")
    trained = [layer(x) for layer in model.values()]

    ferrule.nn.convert(model, "nvfp4", "packed")

    torch.testing.assert_close([layer(x) for layer in model.values()], trained)
    q, k, o = (layer.weight_global_divisor for layer in model.values())
    assert q == k != o
    assert [name for name, _ in model["q_proj"].named_parameters()] == ["bias"]
