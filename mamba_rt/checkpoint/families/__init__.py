"""A file for each family of checkpoints. It maps their config keys and tensor names onto our blocks."""

from mamba_rt.checkpoint.families.bamba import Bamba
from mamba_rt.checkpoint.families.falcon_h1 import FalconH1
from mamba_rt.checkpoint.families.falcon_mamba import FalconMamba
from mamba_rt.checkpoint.families.family import Family, TransformersFamily
from mamba_rt.checkpoint.families.granitemoehybrid import GraniteMoeHybrid
from mamba_rt.checkpoint.families.jamba import Jamba
from mamba_rt.checkpoint.families.llama import Llama
from mamba_rt.checkpoint.families.mamba import Mamba
from mamba_rt.checkpoint.families.mamba2 import Mamba2
from mamba_rt.checkpoint.families.mamba_ssm import MambaSsm
from mamba_rt.checkpoint.families.mistral import Mistral
from mamba_rt.checkpoint.families.nemotron_h import NemotronH
from mamba_rt.checkpoint.families.own import MODEL_TYPES, Own
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.utils.errors import MambaError

# A model that came from none of these is saved as the first that can express it.
TRANSFORMERS: dict[str, TransformersFamily] = {
    family.model_type: family()
    for family in (Mamba, FalconMamba, Mamba2, Llama, Bamba, Jamba, NemotronH, GraniteMoeHybrid, FalconH1)
}


def family_of(keys: Keys) -> Family:
    model_type = keys.get("model_type")
    if model_type in MODEL_TYPES:
        return Own()
    if model_type not in (None, *TRANSFORMERS):
        raise MambaError(f"'model_type' is {model_type!r:.60}, not one of {', '.join(TRANSFORMERS)}")
    if "hidden_size" not in keys:  # files converted to transformers keep the other programs' keys too
        if "dim" in keys:
            return Mistral()
        if "d_model" in keys:
            return MambaSsm()
        raise MambaError("no key gives the model's width: 'd_model', 'hidden_size' or 'dim'")
    if model_type is None:
        raise MambaError("missing key 'model_type'")
    return TRANSFORMERS[model_type]
