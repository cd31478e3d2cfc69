"""Model folders for tests: copies of the golden ones, to edit or damage."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from backends import assert_same_bits, backend
from mamba_rt import MambaError
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.nn.lm import LanguageModel

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = sorted(path.parent.name for path in GOLDEN.glob("*/config.json"))
HYBRIDS = sorted(f"hybrids/{path.parent.name}" for path in GOLDEN.glob("hybrids/*/config.json"))
ABSENT = object()
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def keys_of(case, **changes):
    """Its config, changed. A mapping changes only the keys that it names, and ABSENT removes one."""

    def merged(keys, changes):
        keys = keys | {
            key: merged(keys[key], value) if isinstance(value, dict) and key in keys else value
            for key, value in changes.items()
        }
        return {key: value for key, value in keys.items() if value is not ABSENT}

    return merged(json.loads((GOLDEN / case / "config.json").read_text()), changes)


def copy_of(case, folder, **changes):
    shutil.copytree(GOLDEN / case, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    (folder / "config.json").write_text(json.dumps(keys_of(case, **changes)))
    return folder


def words(nibbles, order=range(8)):
    """Packs the last axis."""
    eights = np.pad(nibbles, [(0, 0), (0, -nibbles.shape[1] % 8)]).reshape(len(nibbles), -1, 8).astype(np.uint32)
    return np.ascontiguousarray(sum(eights[..., each] << 4 * place for place, each in enumerate(order)).view(np.int32))


def opened(folder, name="cpu-f32", training=False):
    source = Checkpoint(folder)
    made = LanguageModel(backend(name), source.config, training)
    source.load_into(made.parameters)
    return made


def weights_in(net):
    return {name: net.parameters.read(name) for name in net.parameters.entries}


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert_same_bits(actual[name], values, name)


def assert_refused(action, *words):
    """With one line that holds all of `words`."""
    with pytest.raises(MambaError) as caught:
        action()
    message = str(caught.value)
    assert "\n" not in message and all(word in message for word in words), message
