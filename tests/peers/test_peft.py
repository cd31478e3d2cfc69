"""PEFT loads our adapters, and we load PEFT's. These tests skip where it is not installed."""

import numpy as np
import pytest

from backends import assert_close
from checkpoints import GOLDEN, copy_of
from mamba_rt import Trainer, load
from specimens import tokens

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = tokens(2, 40)
TIED = {"tie_word_embeddings": True}
NO_OUT_PROJ = {"lora_targets": ["*in_proj.weight"]}  # PEFT refuses that of a Mamba mixer


def logits_of(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(IDS)).logits.numpy()


@pytest.mark.parametrize(
    ("case", "finetune"),
    [
        ("hybrids/llama", {}),
        ("hybrids/llama", {"unfreeze": ["*embedding*", "*norm*"]}),
        ("hybrids/granite-moe", {}),
        ("hybrids/jamba-moe", {}),
        ("hybrids/bamba", {}),
        ("hybrids/nemotron-h", NO_OUT_PROJ),
        ("hybrids/falcon-h1", NO_OUT_PROJ),
        ("mamba2-hf", NO_OUT_PROJ),
        ("mamba1-hf", NO_OUT_PROJ | {"unfreeze": ["*x_proj*", "*dt_proj*", "*embedding*", "*.D"]}),
    ],
)
def test_peft_loads_our_adapter(case, finetune, tmp_path):
    trainer = Trainer(GOLDEN / case, "cpu", finetune={"lora_rank": 3, "lora_alpha": 5, **finetune})
    random = np.random.default_rng(0)
    trainer.set_weights({name: each + random.normal(0, 0.05, each.shape) for name, each in trainer.weights().items()})
    trainer.save_adapter(tmp_path)
    theirs = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(GOLDEN / case), tmp_path)
    assert_close(logits_of(theirs), trainer.model.forward(IDS)[0], "cpu-f32")


@pytest.mark.parametrize(
    ("case", "changes", "options"),
    [
        ("hybrids/llama", {}, {"target_modules": ["q_proj", "v_proj", "gate_proj"], "use_rslora": True}),
        (
            "hybrids/llama",
            {},
            {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_.*": 1}},
        ),
        ("hybrids/llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("hybrids/llama", TIED, {"target_modules": ["lm_head"]}),
        ("hybrids/llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("hybrids/llama", TIED, {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
        ("hybrids/llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("hybrids/llama", {"attention_bias": True}, {"target_modules": ["k_proj"], "bias": "all"}),
        ("hybrids/granite-moe", {}, {"target_modules": ["in_proj", "out_proj", "shared_mlp.input_linear"]}),
        ("hybrids/nemotron-h", {}, {"target_modules": ["in_proj", "k_proj", "up_proj"]}),
        ("mamba1-hf", {}, {"target_modules": ["x_proj", "in_proj", "embeddings"]}),
        ("mamba1-hf", {}, {"target_modules": ["dt_proj"]}),
    ],
)
def test_we_load_pefts_adapter(case, changes, options, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(copy_of(case, tmp_path / "config", **changes))
    base = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for values in base.parameters():
            values.add_(0.1 * torch.randn_like(values))
    base.save_pretrained(tmp_path / "base")
    before, theirs = logits_of(base), peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options))
    with torch.no_grad():
        for values in filter(lambda each: each.requires_grad, theirs.parameters()):
            values.add_(0.3 * torch.randn_like(values))
    theirs.save_pretrained(tmp_path / "adapter")
    # transformers reads the weight of dt_proj without calling the module, so its adapter acts only once it is merged.
    expected = logits_of(theirs.merge_and_unload() if options.get("target_modules") == ["dt_proj"] else theirs)
    assert np.abs(expected - before).max() > 1e-3
    assert_close(load(tmp_path / "base", "cpu", adapter=tmp_path / "adapter").forward(IDS)[0], expected, "cpu-f32")
