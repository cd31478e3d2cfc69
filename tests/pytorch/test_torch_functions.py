"""The drop-in's functions and their gradients, against token loops in f64."""

import pytest

pytest.importorskip("torch")

import token_loops
import torch
from places import assert_all_close, exact, further, opened, results_and_gradients

from mamba_rt import MambaError, pytorch

BATCH, LENGTH = 2, 72
DOCUMENTS = torch.tensor([[0] * 30 + [1] * 40 + [2] * 2, [4] * 72], dtype=torch.int32)
ACTIVATIONS = {"x", "u", "z", "delta", "dt", "B", "C", "xz", "zxbcdt", "out_proj_weight", "outproj_weight"}


def normal(*shape):
    return torch.randn(shape)


def rates(*shape):
    return -torch.rand(shape) * 2 - 0.1


def conv(**more):
    return {"x": normal(BATCH, 12, LENGTH), "weight": normal(12, 4), **more}


def scan1(**more):
    u, delta, b, c = (normal(BATCH, size, LENGTH) for size in (24, 24, 4, 4))
    return {"u": u, "delta": delta, "A": rates(24, 4), "B": b, "C": c, "delta_softplus": True, **more}


def inner(**more):
    return {
        "xz": normal(BATCH, 48, LENGTH), "conv1d_weight": normal(24, 1, 4) / 2, "conv1d_bias": normal(24),
        "x_proj_weight": normal(11, 24) / 5, "delta_proj_weight": normal(24, 3) / 2, "out_proj_weight": normal(5, 24),
        "out_proj_bias": normal(5), "A": rates(24, 4), "D": normal(24), "delta_bias": normal(24), **more,
    }  # fmt: skip


def scan2(**more):
    x, dt, b, c = (normal(BATCH, LENGTH, *rest) for rest in [(4, 8), (4,), (2, 8), (2, 8)])
    return {"x": x, "dt": dt - 1, "A": rates(4), "B": b, "C": c, "chunk_size": 256, "dt_softplus": True, **more}


def split(mlp=0, **more):
    return {
        "zxbcdt": normal(BATCH, LENGTH, 2 * mlp + 100), "conv1d_weight": normal(64, 4) / 2, "conv1d_bias": normal(64),
        "dt_bias": normal(4), "A": rates(4), "D": normal(4), "chunk_size": 64, "headdim": 8, "ngroups": 2, **more,
    }  # fmt: skip


def norm(**more):
    return {"x": normal(BATCH, 9, 24), "weight": normal(24), "bias": None, **more}


CASES = {
    "conv": lambda: ("causal_conv1d_fn", conv()),
    "conv-one-tap": lambda: ("causal_conv1d_fn", conv(weight=normal(12, 1), bias=normal(12))),
    "conv-states": lambda: ("causal_conv1d_fn", conv(
        x=normal(BATCH, LENGTH, 12).mT, bias=normal(12), seq_idx=DOCUMENTS, initial_states=normal(BATCH, 12, 3),
        return_final_states=True, activation="swish",
    )),
    "scan1": lambda: ("selective_scan_fn", scan1()),
    "scan1-groups": lambda: ("selective_scan_fn", scan1(
        B=normal(BATCH, 3, 4, LENGTH), C=normal(BATCH, 3, 4, LENGTH), D=normal(24), z=normal(BATCH, LENGTH, 24).mT,
        delta_bias=normal(24), initial_states=normal(BATCH, 24, 4), return_last_state=True, seq_idx=DOCUMENTS,
    )),
    "scan1-narrow": lambda: ("selective_scan_fn", scan1(
        A=rates(24, 1), B=normal(BATCH, 4, 1, LENGTH), C=normal(BATCH, 1, LENGTH),
    )),
    "scan1-no-softplus": lambda: ("selective_scan_fn", scan1(
        delta=torch.rand(BATCH, 24, LENGTH) ** 4, delta_bias=torch.rand(24) / 100, delta_softplus=False,
    )),
    "inner": lambda: ("mamba_inner_fn", inner(seq_idx=DOCUMENTS)),
    "inner-norms": lambda: ("mamba_inner_fn", inner(B_proj_bias=normal(4), c_rms_weight=normal(4))),
    "scan2": lambda: ("mamba_chunk_scan_combined", scan2(
        D=normal(4), z=normal(BATCH, LENGTH, 4, 8), dt_bias=normal(4), initial_states=normal(BATCH, 4, 8, 8),
        seq_idx=DOCUMENTS, return_final_states=True,
    )),
    "scan2-no-softplus": lambda: ("mamba_chunk_scan_combined", scan2(
        dt=torch.rand(BATCH, LENGTH, 4) - 0.21, dt_softplus=False, dt_limit=(0, 0.7), D=normal(4, 8),
        z=normal(BATCH, LENGTH, 4, 8),
    )),
    "split": lambda: ("mamba_split_conv1d_scan_combined", split(
        rmsnorm_weight=normal(32), outproj_weight=normal(5, 32), outproj_bias=normal(5), seq_idx=DOCUMENTS,
        initial_states=normal(BATCH, 4, 8, 8), return_final_states=True, norm_before_gate=False,
    )),
    "split-mlp": lambda: ("mamba_split_conv1d_scan_combined", split(mlp=3, dt_limit=(0.2, 1.0), rmsnorm_eps=None)),
    "split-skips": lambda: ("mamba_split_conv1d_scan_combined", split(D=normal(4, 8), rmsnorm_weight=normal(32))),
    "layer-norm": lambda: ("layer_norm_fn", norm(bias=normal(24), residual=normal(BATCH, 9, 24), prenorm=True)),
    "layer-norm-bare": lambda: ("layer_norm_fn", norm(rowscale=torch.rand(BATCH, 9) + 1, prenorm=True)),
    "rms-norm": lambda: ("rms_norm_fn", norm(bias=normal(24), residual=normal(BATCH, 9, 24), eps=0.1)),
    "gated-norm": lambda: ("rmsnorm_fn", norm(z=normal(BATCH, 9, 24), group_size=8)),
    "grouped-norm": lambda: ("rmsnorm_fn", norm(group_size=8)),
}  # fmt: skip
EMULATED = ["scan1-groups", "layer-norm"]  # in CI. The modules' tests cover the two mixers.
ON_GPU = ["conv-states", "scan1-groups", "scan2", "layer-norm", "gated-norm"]
EVERYWHERE = [(case, "cpu-f64") for case in CASES] + [(case, "cpu-bf16") for case in ON_GPU]
EVERYWHERE += [(case, "emulator-bf16") for case in EMULATED] + [further(case, "emulator-f32") for case in CASES]
EVERYWHERE += [further(case, "hopper-bf16") for case in ON_GPU] + [(case, "cuda-bf16") for case in ON_GPU]


def placed(arguments, device, dtype):
    """Activations take the place's type. Weights and states stay wide, as under autocast."""

    def place(key, value):
        if not torch.is_tensor(value) or not value.is_floating_point():
            return value.to(device) if torch.is_tensor(value) else value
        return value.to(device, dtype if key in ACTIVATIONS else torch.promote_types(dtype, torch.float32))

    return {key: place(key, value) for key, value in arguments.items()}


def differentiated(function, arguments):
    inputs = {key: each for key, each in arguments.items() if torch.is_tensor(each) and each.is_floating_point()}
    inputs = {key: each.detach().requires_grad_() for key, each in inputs.items()}
    outputs = function(**arguments | inputs)
    found, again = (results_and_gradients(outputs, inputs, retain_graph=True) for _ in range(2))
    assert all(torch.equal(found[key], again[key]) for key in found), "a second backward pass differs"
    return found


def in_f64(arguments):
    def widened(value):
        if not torch.is_tensor(value):
            return value
        return exact(value) if value.is_floating_point() else value.cpu()

    return {key: widened(value) for key, value in arguments.items()}


@pytest.mark.parametrize(("case", "name"), EVERYWHERE)
def test_results_and_gradients(case, name):
    torch.manual_seed(0)
    function, arguments = CASES[case]()
    with opened(name) as (device, dtype):
        arguments = placed(arguments, device, dtype)
        found = differentiated(getattr(pytorch, function), arguments)
        with torch.no_grad():
            alone = getattr(pytorch, function)(**arguments)
    assert found["output 0"].dtype == dtype
    assert torch.equal(found["output 0"], alone[0] if isinstance(alone, tuple) else alone)
    assert_all_close(found, differentiated(getattr(token_loops, function), in_f64(arguments)), name)


@pytest.mark.parametrize("case", ["scan1-groups", "split-skips"])
def test_a_function_compiles_whole(case):
    torch.compiler.reset()
    name, arguments = CASES[case]()
    inputs = {key: each.requires_grad_() for key, each in arguments.items() if key in ACTIVATIONS | {"A"}}
    function = getattr(pytorch, name)
    found = results_and_gradients(torch.compile(function, fullgraph=True, backend="aot_eager")(**arguments), inputs)
    assert_all_close(found, results_and_gradients(function(**arguments), inputs), "cpu-f32")


def test_an_output_has_the_layout_of_its_input():
    first, last = normal(2, 12, 5), normal(2, 5, 12).mT
    assert pytorch.causal_conv1d_fn(first, normal(12, 4)).is_contiguous()
    assert pytorch.causal_conv1d_fn(last, normal(12, 4)).mT.is_contiguous()
    assert pytorch.selective_scan_fn(**scan1()).is_contiguous()


def test_a_negative_seq_idx_is_padding_and_final_states_out_is_filled():
    x, final = normal(1, 3, 6), torch.zeros(1, 3, 3)
    seq_idx = torch.tensor([[-1, -1, 0, 0, 0, 0]])
    out, returned = pytorch.causal_conv1d_fn(x, normal(3, 4), normal(3), seq_idx, None, True, final)
    assert returned is final and torch.equal(final, x[..., 3:])
    assert not out[..., :2].any() and out[..., 2:].all()


@pytest.mark.parametrize("name", ["cpu-f64", "cpu-bf16", "emulator-bf16", further("emulator-f32"), "cuda-bf16"])
def test_state_update_takes_chosen_rows_on_by_one_token(name):
    torch.manual_seed(0)
    with opened(name) as (device, dtype):
        x, dt, b, c, z = (normal(3, 1, *rest) for rest in [(4, 6), (4,), (2, 40), (2, 40), (4, 6)])
        given = {"x": x, "dt": dt, "A": rates(4), "B": b, "C": c, "D": normal(4, 6), "z": z, "dt_bias": normal(4)}
        given, slots = placed(given, device, dtype), torch.tensor([4, -1, 1], device=device)
        x, dt, a, b, c, skip, z, bias = given.values()
        state = normal(5, 4, 6, 40).to(device, dtype)
        before = exact(state).clone()
        dt, a, bias = dt[:, 0, :, None].expand(3, 4, 6), a[:, None, None].expand(4, 6, 40), bias[:, None].expand(4, 6)
        out = pytorch.selective_state_update(state, x[:, 0], dt, a, b[:, 0], c[:, 0], skip, z[:, 0], bias, True, slots)

    options = {"chunk_size": 1, "dt_softplus": True, "return_final_states": True}
    wanted, after = token_loops.mamba_chunk_scan_combined(**in_f64(given), initial_states=before[[4, 0, 1]], **options)
    assert_all_close({"out": out[::2], "state": state[[4, 1]]}, {"out": wanted[::2, 0], "state": after[::2]}, name)
    assert not out[1].any() and torch.equal(exact(state)[[0, 2, 3]], before[[0, 2, 3]])


@pytest.mark.parametrize("ring", [False, True])
def test_conv_update_in_pieces_is_the_whole_convolution(ring):
    x, weight, bias = normal(3, 5, 11).double(), normal(5, 4).double(), normal(5).double()
    state, slots, pieces = x.new_zeros(4, 5, 5), torch.tensor([2, -1, 0]), []
    for start, end in [(0, 1), (1, 4), (4, 10), (10, 11)]:
        lengths = torch.full((3,), start) if ring else None
        pieces.append(pytorch.causal_conv1d_update(x[..., start:end], state, weight, bias, "silu", lengths, slots))
    out = torch.cat(pieces, 2)
    torch.testing.assert_close(out[::2], token_loops.causal_conv1d_fn(x, weight, bias, activation="silu")[::2])
    assert torch.equal(state[[2, 0]], x[::2, :, -5:].roll(11 if ring else 0, 2))
    assert not out[1].any() and not state[1::2].any()


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("selective_scan_fn", scan1(A=rates(24, 4).cfloat()), "'A' must be a tensor of real floats"),
        ("selective_scan_fn", scan1(B=normal(24, 4)), r"'B' of the shape \(dim, dstate\)"),
        ("selective_scan_fn", scan1(C=normal(BATCH, 5, 4, LENGTH)), "one number of groups"),
        ("selective_scan_fn", scan1(delta=normal(BATCH, 24, 3)), r"'delta' must have the shape \(2, 24, 72\)"),
        ("selective_scan_fn", scan1(u=normal(BATCH, 24, 0)), "not be empty"),
        ("mamba_inner_fn", inner(B=normal(24, 4)), "'B' is not supported"),
        ("mamba_inner_fn", inner(x_proj_weight=normal(12, 24)), "'x_proj_weight' must have the shape"),
        ("mamba_chunk_scan_combined", scan2(return_varlen_states=True), "'return_varlen_states' is not supported"),
        ("mamba_chunk_scan_combined", scan2(seq_idx=DOCUMENTS[:1]), "'seq_idx' must have the shape"),
        ("mamba_chunk_scan_combined", scan2(dt_limit=(1, 0)), "'dt_limit'"),
        ("mamba_split_conv1d_scan_combined", split(zxbcdt=normal(BATCH, 3, 99)), "'zxbcdt' must have the shape"),
        ("mamba_split_conv1d_scan_combined", split(headdim=None), "'headdim' must be given"),
        ("causal_conv1d_fn", conv(activation="relu"), "'activation'"),
        ("causal_conv1d_fn", conv(weight=normal(12, 9)), "width of at most 8"),
        ("layer_norm_fn", norm(x1=normal(BATCH, 9, 24)), "'x1' is not supported"),
        ("rmsnorm_fn", norm(group_size=5), "'group_size' must divide"),
    ],
)
def test_what_we_lack_and_wrong_arguments_are_refused_by_name(function, arguments, message):
    with pytest.raises(MambaError, match=message):
        getattr(pytorch, function)(**arguments)


def test_values_that_the_kernels_cannot_take_are_refused():
    with pytest.raises(RuntimeError, match="'A' must not be positive"):
        pytorch.selective_scan_fn(**scan1(A=-rates(24, 4)))
    with pytest.raises(RuntimeError, match="'delta' must not be negative"):
        pytorch.selective_scan_fn(**scan1(delta_softplus=False))
    with opened("emulator-f32"), pytest.raises(MambaError, match="'weight' is float64"):
        pytorch.rms_norm_fn(**norm(weight=normal(24).double()))
