"""The drop-in's modules: against mamba-ssm's own checkpoints, and under what PyTorch can do to a module."""

import copy
import functools
import gc
import json

import pytest
from safetensors.numpy import load_file

pytest.importorskip("torch")

import torch
from places import assert_all_close, further, opened, results_and_gradients
from torch.utils.checkpoint import checkpoint

from checkpoints import GOLDEN
from mamba_rt import MambaError, pytorch
from mamba_rt.pytorch import InferenceParams, Mamba, Mamba2, Mamba3, devices

MIXERS = {
    "mamba1": lambda: Mamba(32, layer_idx=0),
    "mamba2": lambda: Mamba2(32, d_state=16, headdim=16, layer_idx=0),
    "mamba3": lambda: Mamba3(32, d_state=16, headdim=16, layer_idx=0),
    "mamba1-odd": lambda: Mamba(7, d_state=3, d_conv=2, expand=3, bias=True, conv_bias=False, layer_idx=0),
    "mamba2-odd": lambda: Mamba2(
        9, d_state=5, headdim=3, d_ssm=12, ngroups=2, D_has_hdim=True, rmsnorm=False, dt_limit=(0.01, 0.05), layer_idx=0
    ),
    "mimo": lambda: Mamba3(9, d_state=12, headdim=3, ngroups=2, is_mimo=True, is_outproj_norm=True, layer_idx=0),
}
USUAL, FUSED = list(MIXERS)[:3], list(MIXERS)[:2]
CHAIN = 3  # the slack for a module in 16 bits, which rounds after each of its five or six ops


def made(kind, device="cpu", length=70):
    torch.manual_seed(0)
    module = MIXERS[kind]().to(device)
    return module, torch.randn(2, length, module.d_model).to(device).requires_grad_()


def trained(module, x, call=None, autocast=None):
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        out = module(x) if call is None else call(x)
    return results_and_gradients(out, {"x": x, **dict(module.named_parameters())})


def assert_same(found, expected):
    for key, values in expected.items():
        assert torch.equal(found[key], values), key


class GatedMlp(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc1, self.fc2 = torch.nn.Linear(width, 256, bias=False), torch.nn.Linear(128, width, bias=False)

    def forward(self, x):
        y, gate = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(y * torch.nn.functional.silu(gate))


@pytest.mark.parametrize(
    "case", ["mamba1", "mamba2", "mamba2-groups-mlp", "mamba3-siso", "mamba3-siso-norm", "mamba3-mimo"]
)
@pytest.mark.parametrize("fused", [False, True])
def test_mamba_ssms_checkpoints_load_and_give_its_logits_and_gradients(case, fused):
    folder = GOLDEN / f"{case}-official"
    config, expected = json.loads((folder / "config.json").read_text()), load_file(f"{folder}.expected.safetensors")
    options, width = dict(config["ssm_cfg"]), config["d_model"]
    mixer = {"Mamba1": Mamba, "Mamba2": Mamba2, "Mamba3": Mamba3}[options.pop("layer", "Mamba1")]
    if mixer is Mamba3:
        options["A_activation"] = "heavy_tail"
    mlp = GatedMlp if config["d_intermediate"] else torch.nn.Identity
    norm = pytorch.RMSNorm if config["rms_norm"] else torch.nn.LayerNorm
    blocks = [pytorch.Block(width, functools.partial(mixer, **options), mlp, norm, fused, True) for _ in range(2)]
    backbone = {
        "embedding": torch.nn.Embedding(64, width),
        "layers": torch.nn.ModuleList(blocks),
        "norm_f": norm(width),
    }
    model = torch.nn.ModuleDict(
        {"backbone": torch.nn.ModuleDict(backbone), "lm_head": torch.nn.Linear(width, 64, False)}
    )
    if config["tie_embeddings"]:
        model.lm_head.weight = model.backbone.embedding.weight
    model.load_state_dict(torch.load(folder / "pytorch_model.bin", weights_only=True))

    tokens = torch.tensor(expected["tokens"]).long()
    branch, residual = model.backbone.embedding(tokens[:, :-1]), None
    for block in blocks:
        branch, residual = block(branch, residual)
    logits = model.lm_head(model.backbone.norm_f(branch + residual))
    torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]).backward()
    found = {"logits": logits, **{f"grad.{key}": each.grad for key, each in model.named_parameters()}}
    wanted = {key: torch.tensor(each) for key, each in expected.items() if key.startswith(("logits", "grad."))}
    assert_all_close(found, wanted, "cpu-f32")


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, "cpu-bf16") for kind in USUAL]
    + [("mamba1", "hopper-bf16"), ("mamba2", "emulator-bf16")]  # the first has a dt_rank that TMA cannot store alone
    + [further(kind, "emulator-f32") for kind in MIXERS]
    + [further(kind, "hopper-bf16") for kind in USUAL[1:]]
    + [(kind, "cuda-bf16") for kind in USUAL],
)
def test_under_autocast_a_module_comes_close_to_itself_in_f64(kind, name):
    module, x = made(kind)
    expected = trained(copy.deepcopy(module).double(), x.double())
    with opened(name) as (device, dtype):
        found = trained(module.to(device), x.to(device), autocast=None if dtype == torch.float32 else dtype)
    assert found["output 0"].dtype == dtype
    assert_all_close(found, expected, name, slack=1 if dtype == torch.float32 else CHAIN)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, "cpu-f64") for kind in MIXERS]
    + [further(kind, "hopper-bf16") for kind in USUAL]
    + [(kind, "cuda-bf16") for kind in USUAL],
)
@pytest.mark.parametrize("prompt", [2, 6])
def test_decoding_from_a_cache_gives_the_outputs_of_one_pass(kind, name, prompt):
    module, x = made(kind, length=10)
    expected, cache = copy.deepcopy(module).double()(x.double()), InferenceParams(max_seqlen=10, max_batch_size=2)
    with opened(name) as (device, dtype), torch.inference_mode():
        module, x = module.to(device, dtype), x.to(device, dtype)
        pieces = [module(x[:, :prompt], inference_params=cache)]
        for cache.seqlen_offset in range(prompt, 10):
            pieces.append(module(x[:, cache.seqlen_offset, None], inference_params=cache))
        with pytest.raises(MambaError, match="a step takes one token"):
            module(x, inference_params=cache)
    assert_all_close({"out": torch.cat(pieces, 1)}, {"out": expected}, name, CHAIN if dtype.itemsize == 2 else 1)


@pytest.mark.parametrize("kind", MIXERS)
def test_packed_documents_do_not_see_each_other(kind):
    module, x = (each.double() for each in made(kind, length=9))
    apart = torch.cat([module(x[:1, :4]), module(x[:1, 4:])], 1)
    torch.testing.assert_close(module(x[:1], seq_idx=torch.tensor([[0] * 4 + [1] * 5])), apart)
    if isinstance(module, Mamba3):
        torch.testing.assert_close(module(x[:1], cu_seqlens=torch.tensor([0, 4, 9])), apart)
    if isinstance(module, Mamba2):
        torch.testing.assert_close(module(x.flatten(0, 1), seqlen=9), module(x).flatten(0, 1))


WRAPPED = [(kind, name) for kind in USUAL for name in ("cpu-f32", "cuda-bf16")] + [("mamba2", "emulator-bf16")]


@pytest.mark.parametrize(("kind", "name"), WRAPPED)
def test_checkpointing_and_hooks_on_saved_tensors_change_no_bit(kind, name):
    with opened(name) as (device, dtype):
        module, x = made(kind, device)
        run = functools.partial(trained, module, x, autocast=None if dtype == torch.float32 else dtype)
        expected = run()
        assert_same(run(functools.partial(checkpoint, module, use_reentrant=False)), expected)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda kept: kept.to("cpu", copy=True), lambda kept: kept.to(device)
        ):
            assert_same(run(), expected)


@pytest.mark.parametrize(("kind", "name"), WRAPPED)
def test_a_module_compiles_whole_at_one_length_and_at_any(kind, name):
    torch.compiler.reset()
    with opened(name) as (device, dtype):
        module, x = made(kind, device)
        compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
        for length in (70, 66, 68):  # the second makes the length dynamic
            run = functools.partial(
                trained, module, x[:, :length].clone(), autocast=None if dtype == torch.float32 else dtype
            )
            with torch.compiler.set_stance("fail_on_recompile" if length == 68 else "default"):
                assert_same(run(compiled), run())


@pytest.mark.parametrize("name", [further("emulator-bf16"), "cuda-bf16"])
def test_a_block_goes_through_inductor(name):
    torch.compiler.reset()
    with opened(name) as (device, dtype):
        mixer, x = made("mamba2", device)
        block = pytorch.Block(32, lambda _: mixer, torch.nn.Identity, pytorch.RMSNorm, fused_add_norm=True).to(device)
        whole = torch.compile(block, fullgraph=True)
        assert_all_close(trained(block, x, whole, dtype), trained(block, x, autocast=dtype), name)


@pytest.mark.parametrize("kind", FUSED)
def test_a_decode_step_compiles_whole(kind):
    torch.compiler.reset()
    module, x = made(kind, length=1)
    step = torch.compile(module.step, fullgraph=True, backend="aot_eager")
    ours, theirs = (module.allocate_inference_cache(2, 8) for _ in range(2))
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(step(x, *ours), module.step(x, *theirs))


@pytest.mark.parametrize("kind", USUAL)
def test_a_cuda_graph_replays_both_passes_on_new_inputs(kind):
    with opened("cuda-bf16") as (device, dtype):
        (module, x), side, graph = made(kind, device), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def run():
        with torch.autocast("cuda", dtype, cache_enabled=False):
            out = module(x)
        return out.detach(), *torch.autograd.grad(out.float().square().sum(), [x, *module.parameters()])

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = run()
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, run(), rtol=0, atol=0)


def test_the_backward_pass_does_not_scan_again_and_what_was_saved_is_freed(monkeypatch):
    module, x = made("mamba2")
    with opened("emulator-bf16") as (_, dtype):
        gpu, kernels = devices._ON_HOST.gpu, []
        bind = gpu.sequence_on

        def logged(stream, launches):
            start = bind(stream, launches)
            return lambda: (kernels.extend(launch.name for launch in launches), start())

        monkeypatch.setattr(gpu, "sequence_on", logged)
        trained(module, x, autocast=dtype)
    assert kernels.count("ssd_forward") == kernels.count("ssd_backward") == 1

    gc.collect()
    out = module(x)
    assert len(devices._ON_HOST._tickets) == 1
    out.sum().backward()
    assert not devices._ON_HOST._tickets


def test_first_parameters_have_mamba_ssms_distributions_and_marks():
    torch.manual_seed(0)
    first, second = Mamba(512), Mamba2(512, headdim=2, d_state=2)
    for bias in first.dt_proj.bias, second.dt_bias, Mamba3(512, headdim=2, d_state=4).dt_bias:
        decades = torch.nn.functional.softplus(bias.detach()).log10()
        torch.testing.assert_close(
            decades.quantile(torch.tensor([0, 0.5, 1])), torch.tensor([-3.0, -2, -1]), atol=0.15, rtol=0
        )
    torch.testing.assert_close(first.A_log.exp(), torch.arange(1.0, 17).expand(1024, 16))
    assert 1 <= second.A_log.exp().min() < 1.2 and 15.8 < second.A_log.exp().max() <= 16
    assert 0.99 < first.dt_proj.weight.abs().max() * 32**0.5 <= 1
    assert first.dt_proj.bias._no_reinit and first.D._no_weight_decay and second.A_log._no_weight_decay


def test_wrong_settings_are_refused_by_name():
    for build, message in [
        (lambda: Mamba2(32, process_group=object()), "'process_group' is not supported"),
        (lambda: Mamba2(33), "'headdim' must divide"),
        (lambda: Mamba3(32, d_state=7), "'d_state' must be even"),
        (lambda: Mamba(8, d_conv=9), "'d_conv'"),
        (lambda: Mamba(8)(torch.ones(1, 2, 8), InferenceParams(1, 1)), "'layer_idx'"),
    ]:
        with pytest.raises(MambaError, match=message):
            build()
