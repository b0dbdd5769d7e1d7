import pytest
import torch
import transformers

from equishard import EquishardError
from equishard.cost import Architecture
from equishard.cost.architecture import FAMILIES
from tests.cost.cases import config_of

SILENT = ("num_key_value_heads", "head_dim", "num_local_experts", "n_inner")


@pytest.mark.parametrize(
    "config",
    [
        *(config_of(family) for family in FAMILIES),
        *({k: v for k, v in config_of(family, heads=32, layers=7).items() if k not in SILENT} for family in FAMILIES),
        *(config_of(family, attention_bias=True, mlp_bias=True, tie_word_embeddings=False) for family in FAMILIES),
        config_of("opt", word_embed_proj_dim=12, do_layer_norm_before=False, enable_bias=False),
        config_of("qwen2", layers=3, use_sliding_window=True, max_window_layers=1),
        config_of("mistral", sliding_window=None),
    ],
    ids=lambda config: config["model_type"],
)
def test_weights_are_those_that_transformers_builds(config):
    theirs = transformers.AutoConfig.for_model(**config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters()}
    kinds = getattr(theirs, "layer_types", None)
    every = theirs.num_hidden_layers * bool(getattr(theirs, "sliding_window", None))
    for ours in map(Architecture.from_config, (config, theirs.to_diff_dict())):
        assert [w.shape for w in ours.block] == [shape for name, shape in shapes.items() if ".0." in name]
        outside = [shape for name, shape in shapes.items() if not any(part.isdigit() for part in name.split("."))]
        assert [w.shape for w in ours.root] == outside
        assert ours.expert_parameters == sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
        assert ours.parameters == model.num_parameters()
        assert ours.windowed == (kinds.count("sliding_attention") if kinds else every)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "no formulas for the model type 'mamba'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false, not 'false'"),
        ({"model_type": ["llama"]}, "no formulas for the model type"),
        ({"hidden_size": None}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be a whole number"),
        ({"num_attention_heads": 10**9}, "above the limit"),
        ({"num_hidden_layers": 10**6}, "above the limit"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_a_config_that_cannot_be_counted_is_refused(changes, message):
    with pytest.raises(EquishardError, match=message):
        Architecture.from_config(config_of("llama") | changes)
