import mamba_rt
from backends import assert_same_bits
from specimens import model, tokens


def test_a_saved_model_gives_the_same_logits(tmp_path):
    specimen = model("mamba2", "cpu-f32")
    specimen.save(tmp_path)
    assert_same_bits(mamba_rt.load(tmp_path, "cpu").forward(tokens(2, 9))[0], specimen.forward(tokens(2, 9))[0])
