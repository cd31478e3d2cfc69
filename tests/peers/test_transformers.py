"""transformers and PyTorch read what we write, and the reverse. These tests skip where those are not installed."""

import functools

import numpy as np
import pytest
from safetensors.numpy import load_file

from backends import assert_close
from checkpoints import GOLDEN, HYBRIDS, assert_same_weights, copy_of, opened, weights_in
from mamba_rt import checkpoint, load
from mamba_rt.api.model import Model
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from specimens import network, tokens

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MIXER = {"d_state": 8, "headdim": 8, "ngroups": 2, "d_conv": 3, "bias": True, "dt_limit": [0.01, 0.05]}
# Models of a YAML config, for which saving has to find a family.
BLOCKS = {
    "n_layer": 2,
    "mamba2": {"d_state": 8, "headdim": 8},
    "attention": {"num_heads": 2, "rotary_emb_dim": 16, "qkv_proj_bias": False, "out_proj_bias": False},
    "moe": {"width": 8, "shared_width": 8},
    "d_model": 32,
}
LAYERS = [["mamba2+moe", "attention+moe"], ["attention+moe"], ["mamba2+mlp", "attention+mlp"], ["attention&mamba2+mlp"]]
MODELS = {
    "mamba1": lambda: opened(GOLDEN / "mamba1-official", training=True),
    "falcon": lambda: opened(GOLDEN / "falcon-mamba-hf", training=True),
    "mamba2": lambda: opened(GOLDEN / "mamba2-official", training=True),
    "mamba2-options": lambda: network("mamba2", "cpu-f32", True, norm_eps=1e-3, tie_embeddings=False, mamba2=MIXER),
    **{
        " ".join(layers): functools.partial(
            network, "mamba2", "cpu-f32", True, layers=layers, d_intermediate=8, **BLOCKS
        )
        for layers in LAYERS
    },
    **{case: functools.partial(opened, GOLDEN / case, training=True) for case in HYBRIDS},
}


def trained(net):
    optimizer, ids = Optimizer(net.parameters, OptimConfig()), tokens(2, 33, seed=1)
    learner = LossProgram(net, (2, 32), optimizer.loss_scale)
    optimizer.reset()
    for _ in range(5):
        learner(ids[:, :-1], ids[:, 1:], weight=1 / 64)()
        optimizer.step(1e-2)
    return net


@pytest.mark.parametrize("case", MODELS)
def test_transformers_loads_what_we_trained_and_gives_our_logits(tmp_path, case):
    net, ids = trained(MODELS[case]()), tokens(2, 40)
    checkpoint.save(tmp_path, net.config, net.parameters, None, "transformers")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        assert_close(theirs(torch.tensor(ids)).logits, Model(net).forward(ids)[0], "cpu-f32")
        greedy = theirs.generate(torch.tensor(ids), max_new_tokens=1)[:, 40:].tolist()
    assert greedy == Model(net).generate(ids.tolist(), max_new_tokens=1, temperature=0)

    theirs.save_pretrained(tmp_path / "back", max_shard_size="30KB")
    assert (tmp_path / "back/model.safetensors.index.json").exists()
    assert_same_weights(weights_in(opened(tmp_path / "back")), weights_in(net))


LINEAR = {"rope_type": "linear", "factor": 3.0}
LIMITS = [0.01, 0.05]
# What the golden checkpoints leave at one value.
OPTIONS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rope_parameters": LINEAR}),
    ("bamba", {"mamba_n_groups": 2, "mamba_proj_bias": True, "rope_parameters": {"partial_rotary_factor": 0.25}}),
    ("falcon-h1", {"mamba_rms_norm": True, "mamba_n_groups": 3, "mamba_proj_bias": True, "projectors_bias": True}),
    ("falcon-h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "attention_bias": True, "mlp_bias": True}),
    ("granite-moe", {"position_embedding_type": "rope", "mamba_n_groups": 2, "num_local_experts": 20}),
    ("jamba-moe", {"num_experts": 1, "mamba_dt_rank": "auto", "mamba_proj_bias": True, "mamba_conv_bias": False}),
    ("nemotron-h", {"mlp_bias": True, "use_bias": True, "time_step_limit": LIMITS}),
    ("nemotron-h-moe", {"n_group": 4, "topk_group": 2, "norm_topk_prob": False}),
]


@pytest.mark.parametrize(("case", "changes"), OPTIONS)
def test_the_families_options_mean_what_they_do_in_transformers(tmp_path, case, changes):
    config = transformers.AutoConfig.from_pretrained(copy_of(f"hybrids/{case}", tmp_path, **changes))
    torch.manual_seed(0)
    theirs, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), tokens(2, 40)
    with torch.no_grad():
        for values in theirs.state_dict().values():
            values.add_(0.2 * torch.randn_like(values))
        expected = theirs(torch.tensor(ids)).logits
    theirs.save_pretrained(tmp_path)
    model = load(tmp_path, "cpu")
    assert_close(model.forward(ids)[0], expected, "cpu-f32")
    model.save(tmp_path / "back", "transformers")
    assert_same_weights(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "back", tmp_path)))


def test_transformers_loads_the_byte_tokenizer(tmp_path):
    net, text = network("mamba2", "cpu-f32", vocab_size=256), "naïve 🐍 , ok\n"
    checkpoint.save(tmp_path, net.config, net.parameters, ByteTokenizer(), "transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.encode(text) == list(text.encode()) and theirs.decode(list(text.encode())) == text


def test_torch_loads_our_pytorch_model_bin(tmp_path):
    net = opened(GOLDEN / "mamba2-official")
    checkpoint.save(tmp_path, net.config, net.parameters, None, "mamba-ssm-bin")
    ours, theirs = (
        {name: values.numpy() for name, values in torch.load(folder / "pytorch_model.bin", weights_only=True).items()}
        for folder in (tmp_path, GOLDEN / "mamba2-official")
    )
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_we_load_parameters_that_are_strided_views_of_one_storage(tmp_path, dtype):
    path = copy_of("mamba2-official", tmp_path) / "pytorch_model.bin"
    tensors = torch.load(path, weights_only=True)
    flat = torch.cat([values.t().flatten() if values.ndim == 2 else values.flatten() for values in tensors.values()])
    pieces = flat.to(getattr(torch, dtype)).split([values.numel() for values in tensors.values()])
    views = {
        name: piece.view(values.shape[::-1]).t() if values.ndim == 2 else piece.view(values.shape)
        for (name, values), piece in zip(tensors.items(), pieces, strict=True)
    }
    torch.save({name: torch.nn.Parameter(view) for name, view in views.items()}, path)
    for name, values in weights_in(opened(tmp_path)).items():
        np.testing.assert_array_equal(values, views[name].float().numpy(), name)
