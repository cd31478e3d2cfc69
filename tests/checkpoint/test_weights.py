"""Weight files: every layout loads to the same values, and a faulty one is refused by name."""

import json
import pickle
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from backends import assert_same_bits, backend
from checkpoints import GOLDEN, assert_refused, assert_same_weights, copy_of, opened, weights_in
from mamba_rt import checkpoint, load
from mamba_rt.api.model import Model
from mamba_rt.checkpoint import Checkpoint, torch_file
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.lm import LanguageModel

TENSORS = load_file(GOLDEN / "mamba2-hf/model.safetensors")
WEIGHTS = {name.replace("embeddings", "embedding"): values for name, values in TENSORS.items()}
SOME = "backbone.layers.0.mixer.D"


@pytest.fixture
def folder(tmp_path):
    """With a config, and no weights yet."""
    (copy_of("mamba2-hf", tmp_path) / "model.safetensors").unlink()
    return tmp_path


def store(tensors, path):
    if path.suffix == ".bin":
        torch_file.write(path, {name: name for name in tensors}, tensors.get)
    else:
        save_file(tensors, path)


def store_shards(path):
    homes = {name: f"part-{index % 3}{path.suffix}" for index, name in enumerate(TENSORS)}
    for shard in set(homes.values()):
        store({name: TENSORS[name] for name in homes if homes[name] == shard}, path.with_name(shard))
    path.with_name(f"{path.name}.index.json").write_text(json.dumps({"weight_map": homes}))


def edit_zip(path, edit):
    """`edit` changes a mapping from the members' names, less their top folder, to their bytes."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    edit(members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"any name/{name}", content)


each_container = pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])


@each_container
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_every_type_loads(folder, file, dtype):
    store({name: values.astype(dtype) for name, values in TENSORS.items()}, folder / file)
    expected = {name: values.astype(dtype).astype(np.float32) for name, values in WEIGHTS.items()}
    assert_same_weights(weights_in(opened(folder)), expected)


@each_container
def test_shards_load_and_files_that_the_index_does_not_list_are_left_alone(folder, file):
    store_shards(folder / file)
    (folder / "other.safetensors").write_text("not weights")
    assert_same_weights(weights_in(opened(folder)), WEIGHTS)
    next(folder.glob("part-1.*")).unlink()
    assert_refused(lambda: opened(folder), "index.json", "part-1")


def test_an_index_reaches_only_its_own_folder(tmp_path):
    inner = copy_of("mamba2-hf", tmp_path / "inner")
    (inner / "model.safetensors").rename(tmp_path / "outer.safetensors")
    (inner / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {SOME: "../outer.safetensors"}}))
    assert_refused(lambda: opened(inner), "../outer.safetensors")


def test_mistrals_layout_loads(tmp_path):
    keys = {"dim": 64, "n_layers": 1, "vocab_size": 32, "n_groups": 2, "tie_embeddings": False, "model_type": "mamba"}
    (tmp_path / "params.json").write_text(json.dumps(keys))
    net = LanguageModel(backend("cpu-f32"), checkpoint.configs.read(keys))
    net.parameters.initialize(seed=0)
    store({f"model.{name}": values for name, values in weights_in(net).items()}, tmp_path / "consolidated.safetensors")
    assert_same_weights(weights_in(opened(tmp_path)), weights_in(net))
    assert f"model.{SOME}" in Checkpoint(tmp_path).as_stored(weights_in(net))


@pytest.mark.parametrize("kept", ["backbone.embeddings.weight", "lm_head.weight"])
def test_a_tied_file_may_keep_either_of_the_pair_but_not_two_that_differ(tmp_path, kept):
    folder = copy_of("mamba2-hf", tmp_path, tie_word_embeddings=True)
    assert_refused(lambda: opened(folder), "lm_head.weight", "differs")
    body = {name: values for name, values in TENSORS.items() if "layers" in name or "norm_f" in name}
    store(body | {kept: TENSORS[kept]}, folder / "model.safetensors")
    assert_same_weights(weights_in(opened(folder)), body | {"backbone.embedding.weight": TENSORS[kept]})


@each_container
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({SOME: None}, [SOME, "missing"]),
        ({"lm_head.weight": None}, ["lm_head.weight", "missing"]),
        ({SOME: np.ones(5, np.float32)}, [SOME, "(5,)", "(4,)"]),
        ({"backbone.layers.2.mixer.D": TENSORS[SOME]}, ["backbone.layers.2.mixer.D", "no place"]),
        ({f"model.{SOME}": TENSORS[SOME]}, [SOME, "twice"]),
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_named(folder, file, changes, words):
    store({name: values for name, values in (TENSORS | changes).items() if values is not None}, folder / file)
    assert_refused(lambda: opened(folder), file, *words)


def test_a_tensor_of_integers_is_named(folder):
    store(TENSORS | {SOME: np.ones(4, np.int8)}, folder / "model.safetensors")
    assert_refused(lambda: opened(folder), SOME, "I8")


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 4096}, {"vocab_size": 2**30}])
def test_a_huge_config_is_refused_before_anything_is_allocated(tmp_path, changes):
    assert_refused(lambda: Checkpoint(copy_of("mamba2-hf", tmp_path, **changes)), "model.safetensors", "backbone.")


def test_a_truncated_tensor_is_named(folder):
    path = folder / "model.safetensors"
    store(TENSORS, path)
    path.write_bytes(path.read_bytes()[:-4])
    assert_refused(lambda: opened(folder), path.name, "cut short", "lm_head.weight")

    path = path.rename(folder / "pytorch_model.bin")
    store(TENSORS, path)
    edit_zip(path, lambda members: members.update({"data/0": members["data/0"][:-4]}))
    assert_refused(lambda: opened(folder), path.name, "cut short", next(iter(TENSORS)))


@each_container
def test_a_file_cut_anywhere_or_left_as_a_pointer_is_refused(folder, file):
    store(TENSORS, folder / file)
    whole = (folder / file).read_bytes()
    for length in (0, 1, 8, 100, len(whole) // 2, len(whole) - 1):
        (folder / file).write_bytes(whole[:length])
        assert_refused(lambda: opened(folder), file)
    (folder / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert_refused(lambda: opened(folder), file, "git lfs pull")


def test_a_pickle_that_names_anything_else_runs_nothing(folder):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    store(TENSORS, folder / "pytorch_model.bin")
    for content, word in [(MakesAFile(), "io.open"), ({"a": [MakesAFile()]}, "io.open"), ({"epoch": 3}, "'epoch'")]:
        for protocol in (2, 5):
            pickled = {"data.pkl": pickle.dumps(content, protocol)}
            edit_zip(folder / "pytorch_model.bin", lambda members, pickled=pickled: members.update(pickled))
            assert_refused(lambda: opened(folder), "pytorch_model.bin", word)
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(MakesAFile()))
    assert_refused(lambda: opened(folder), "pytorch_model.bin")
    assert not (folder / "ran").exists()


def test_a_view_keeps_its_offset_and_strides_and_stays_within_its_storage(tmp_path):
    def read_view(offset, shape, strides):
        whole, view = (torch_file._pickled(each)[1:-1] for each in ((0, (24,), (1,)), (offset, shape, strides)))
        store({"a": np.arange(24, dtype=np.float32)}, tmp_path / "a.bin")
        edit_zip(tmp_path / "a.bin", lambda parts: parts.update({"data.pkl": parts["data.pkl"].replace(whole, view)}))
        return torch_file.read(tmp_path / "a.bin")["a"]

    assert read_view(5, (2, 3), (1, 4)).tolist() == [[5, 9, 13], [6, 10, 14]]
    for view in [(15, (2, 3), (1, 4)), (-1, (2,), (1,)), (0, (2,), (-1,)), (0, (3,), (2**62,))]:
        assert_refused(lambda view=view: read_view(*view), "'a'")


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("case", ["hybrids/granite-moe", "hybrids/jamba-moe"])
def test_the_size_of_the_blocks_changes_neither_the_weights_nor_the_fingerprint(monkeypatch, case, quantize):
    monkeypatch.setattr("mamba_rt.engine.fingerprint.SAMPLE", 100)
    whole, ids = load(GOLDEN / case, "cpu", quantize=quantize), [[1, 2, 3]]
    monkeypatch.setattr("mamba_rt.checkpoint.tensors.BLOCK", 100)
    in_blocks, state = load(GOLDEN / case, "cpu", quantize=quantize), whole.read(ids)
    assert_same_bits(in_blocks.forward(ids, state)[0], whole.forward(ids, state)[0])
    assert_same_bits(Model(in_blocks._network).forward(ids, state)[0], whole.forward(ids, state)[0])


@pytest.mark.parametrize(
    ("case", "name"), [("nemotron-h", "mtp.layers.0.norm.weight"), ("llama", "model.layers.0.attn.rotary_emb.inv_freq")]
)
def test_tensors_that_decoding_does_not_use_are_passed_over(tmp_path, case, name):
    path = copy_of(f"hybrids/{case}", tmp_path) / "model.safetensors"
    store(load_file(path) | {name: np.ones(4, np.float32)}, path)
    assert_same_weights(weights_in(opened(tmp_path)), weights_in(opened(GOLDEN / "hybrids" / case)))


def test_a_missing_expert_is_named_as_its_family_spells_it(tmp_path):
    path = copy_of("hybrids/jamba-moe", tmp_path) / "model.safetensors"
    name = "model.layers.3.feed_forward.experts.2.gate_proj.weight"
    store({key: values for key, values in load_file(path).items() if key != name}, path)
    assert_refused(lambda: opened(tmp_path), name, "missing")


@pytest.mark.parametrize("dialect", ["mamba-ssm", "mamba-ssm-bin"])
def test_saving_and_loading_hold_at_most_two_tensors(tmp_path, dialect):
    net = LanguageModel(backend("cpu-f32"), ModelConfig(256, 12))
    largest = max(values.nbytes for values in weights_in(net).values())
    tracemalloc.start()
    try:
        checkpoint.save(tmp_path, net.config, net.parameters, None, dialect)
        Checkpoint(tmp_path).load_into(net.parameters)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert largest <= peak < 2 * largest
