"""Nothing about an accelerated model changes but its speed."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

import fastflow as ff
from fastflow.adapters import accelerate
from tests.adapters.models import COVERED, assert_same, build, results
from tests.helpers import randomize

# One model for each way of overriding.
KINDS = [
    "nflows-affine",
    "nflows-spline-both",
    "glasflow-maf",
    "zuko-affine",
    "zuko-nsf",
    "normflows-affine",
    "normflows-masked",
    "freia-glow",
    "freia-all-in-one",
]


def pair(name, **options):
    """An accelerated model, and an untouched copy."""
    model = build(name, **options)
    plain = copy.deepcopy(model)
    assert accelerate(model).replaced
    return model, plain


def assert_agree(model, plain):
    inputs = model.inputs()
    assert_same(results(model, *inputs), results(plain, *inputs))


@pytest.mark.parametrize("name", COVERED)
def test_the_swap_touches_no_state_and_undo_leaves_no_trace(name):
    model = build(name)
    modules, parameters = list(model.modules()), list(model.parameters())
    before = [(type(module), set(vars(module))) for module in modules]
    text, state = repr(model), copy.deepcopy(model.state_dict())
    generator = torch.get_rng_state()
    called = []
    for module in modules:
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.register_forward_pre_hook(lambda module, _: called.append(module))

    report = accelerate(model)
    assert not called and torch.equal(torch.get_rng_state(), generator)
    assert all(
        a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert all(isinstance(m, kind) for m, (kind, _) in zip(model.modules(), before, strict=True))
    assert list(model.state_dict()) == list(state) and repr(model) == text
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert accelerate(model).replaced == report.replaced

    report.undo()
    report.undo()
    assert [(type(module), set(vars(module))) for module in modules] == before


@pytest.mark.parametrize("name", COVERED)
def test_what_pickled_before_still_does(name):
    model, plain = pair(name)
    classes = {type(module) for module in model.modules()}
    assert pickle.loads(pickle.dumps(classes)) == classes
    try:
        pickle.dumps(plain)
    except (AttributeError, pickle.PicklingError):
        return  # It holds a lambda.
    assert_agree(pickle.loads(pickle.dumps(model)), plain)


@pytest.mark.parametrize("name", KINDS)
def test_a_deep_copy_has_its_own_weights(name):
    model, plain = pair(name)
    twin = randomize(copy.deepcopy(model))
    assert [type(m) for m in twin.modules()] == [type(m) for m in model.modules()]
    assert_agree(model, plain)
    plain.load_state_dict(twin.state_dict())
    assert_agree(twin, plain)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", ["nflows-affine", "zuko-affine", "normflows-masked"])
def test_a_checkpoint_with_other_masks_is_followed(name, assign, backend):
    model, plain = pair(name)
    assert_agree(model, plain)
    for key, buffer in plain.named_buffers():
        if key.endswith("_features"):
            buffer.copy_((buffer + 1) % 5)
        elif key.endswith(("mask", ".b")):
            buffer.copy_(buffer.roll(1, -1))
    file = io.BytesIO()
    torch.save(plain.state_dict(), file)
    file.seek(0)
    model.load_state_dict(torch.load(file, weights_only=True), assign=assign)
    assert_agree(model, plain)


def test_a_mask_edited_in_place_is_followed():
    model, plain = pair("normflows-masked", mask=(1.0, 0.0, 0.0))
    for each in (model, plain):
        each.flow.b.fill_(0.25)
    assert_agree(model, plain)


@pytest.mark.parametrize(
    ("name", "path", "option", "value", "stays"),
    [
        ("nflows-spline", "flow", "tail_bound", 1.5, True),
        ("nflows-spline", "flow", "tail_bound", torch.tensor(1.5), False),
        ("nflows-affine", "flow", "_scale_and_shift", lambda p: (p[:, :3].exp(), p[:, 3:]), False),
        ("nflows-spline", "flow", "_coupling_transform", lambda x, *_, **__: (x, x.sum(1)), False),
        ("nflows-maf", "flow", "_epsilon", 0.1, True),
        ("nflows-maf", "flow", "_epsilon", nn.Parameter(torch.tensor(1e-3).double()), False),
        ("freia-glow", "flow.module_list.0", "f_clamp", lambda r: 0.636 * r.detach().atan(), False),
        ("glasflow-general", "flow", "scale_activation", torch.exp, True),
        ("normflows-affine", "flow.flows.1", "scale_map", "sigmoid", True),
        ("freia-glow", "flow.module_list.0", "clamp", 0.5, True),
        ("freia-all-in-one", "flow.module_list.0", "GIN", True, False),
    ],
)
def test_an_option_set_later_is_followed(name, path, option, value, stays):
    model, plain = pair(name)
    for each in (model, plain):
        setattr(each.get_submodule(path), option, value)
    assert (type(model.get_submodule(path)) is not type(plain.get_submodule(path))) == stays
    x, context = model.inputs()
    assert_same(model(x, context), plain(x, context))


def test_an_option_made_a_buffer_is_followed():
    model, plain = pair("nflows-spline")
    for each in (model, plain):
        del each.flow.tail_bound
        each.flow.register_buffer("tail_bound", torch.tensor(1.5))
    assert_agree(model, plain)


def test_a_class_derived_after_the_swap_follows_options_and_undo():
    model, plain = pair("nflows-spline-both")
    report = accelerate(model)
    for each in (model, plain):
        layer = each.flow.unconditional_transform
        parametrize.register_parametrization(layer, "unnormalized_widths", nn.Tanh())
        layer.tail_bound = 1.5
    assert_agree(model, plain)
    report.undo()
    assert_agree(model, plain)
    assert not any(hasattr(module, "_plan") for module in model.modules())


def test_a_method_wrapped_after_the_swap_survives_a_second_call():
    model, plain = pair("nflows-spline")
    forward, calls = model.flow.forward, []
    model.flow.forward = lambda *arguments: calls.append(1) or forward(*arguments)
    assert accelerate(model).replaced and not calls
    assert_agree(model, plain)


def test_a_replaced_layers_class_builds_the_librarys_layer():
    model, plain = pair("nflows-maf")
    layer = type(model.flow)(3, 8)
    assert type(layer) is type(plain.flow) and layer.features == 3


def test_a_new_conditioner_brings_its_own_width():
    model, plain = pair("nflows-spline")
    net = randomize(type(plain.flow.transform_net)(2, 33, 20, context_features=2)).double()
    model.flow.transform_net = plain.flow.transform_net = net
    assert_agree(model, plain)


def test_a_live_optimiser_goes_on(backend):
    models = [build("nflows-affine")]
    models.append(copy.deepcopy(models[0]))
    inputs = models[0].inputs()
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in models]
    for step in range(4):
        if step == 2:
            accelerate(models[0])
        for model, optimizer in zip(models, optimizers, strict=True):
            y, logdet = model(*inputs)
            optimizer.zero_grad()
            (y.square().sum() - logdet.sum()).backward()
            optimizer.step()
    assert_same(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize("name", KINDS)
def test_hooks_fire_as_they_did(name):
    model = build(name)
    calls = []
    for key, module in model.named_modules():
        module.register_forward_hook(lambda *_, key=key: calls.append(key))
    inputs = model.inputs()
    results(model, *inputs)
    before = calls.copy()
    accelerate(model)
    calls.clear()
    results(model, *inputs)
    assert calls == before


@pytest.mark.parametrize("name", KINDS)
def test_another_dtype_and_autocast(name, backend):
    model, plain = (each.float() for each in pair(name))
    x, context = model.inputs()
    exact = plain(x, context)
    torch.testing.assert_close(model(x, context), exact, rtol=1e-4, atol=1e-4)
    with torch.autocast(x.device.type, torch.bfloat16):
        y, logdet = model(x, context)
    torch.testing.assert_close((y.float(), logdet), exact, rtol=0.1, atol=0.1)
    assert y.dtype == (torch.bfloat16 if name == "freia-all-in-one" else torch.float32)


@pytest.mark.parametrize("name", KINDS)
def test_second_derivatives(name, backend):
    def score_matching(model):
        y, logdet = model(x, context)
        (score,) = torch.autograd.grad(logdet.sum() - y.square().sum(), x, create_graph=True)
        weights = [p for p in model.parameters() if p.requires_grad]
        return torch.autograd.grad(score.square().sum(), [x, *weights], materialize_grads=True)

    model, plain = pair(name)
    x, context = model.inputs()
    x.requires_grad_()
    assert_same(score_matching(model), score_matching(plain))


@pytest.mark.parametrize("name", KINDS)
def test_jacobians_by_torch_func(name):
    model, plain = pair(name)
    x, context = model.inputs(2)
    expected = torch.autograd.functional.jacobian(lambda x: plain(x, context), x)
    assert_same(torch.func.jacrev(lambda x: model(x, context))(x), expected)


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("name", ["nflows-affine", "normflows-masked", "zuko-affine"])
def test_vmap_batches_every_operation(name):
    model, plain = pair(name)
    x, context = model.inputs()
    mapped = torch.vmap(lambda x: model(x, context))(x[None])
    assert_same([each[0] for each in mapped], plain(x, context))


@pytest.mark.parametrize("name", KINDS)
def test_it_compiles(name):
    model, plain = pair(name)
    torch.compiler.reset()
    x, context = model.inputs()
    # zuko's own chain of transforms breaks the graph.
    compiled = torch.compile(model, fullgraph="zuko" not in name, backend="eager")
    with ff.use_backend("auto"):
        assert_same(compiled(x, context), plain(x, context))


def test_distributed_data_parallel():
    model, plain = pair("nflows-spline")
    inputs = model.inputs()
    torch.distributed.init_process_group("fake", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped.register_comm_hook(None, noop_hook)
        for each in (wrapped, plain, wrapped, plain):
            sum(output.sum() for output in each(*inputs)).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


class Syncs(TorchDispatchMode):
    """Lists the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        if by_mask or name in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
            self.found.append(name)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", COVERED)
def test_only_a_domain_check_waits_for_the_device(name):
    model, _ = pair(name)
    inputs = model.inputs()
    with Syncs() as syncs:
        results(model, *inputs)
    assert set(syncs.found) == ({"equal"} if model.unit else set())
