"""Real architectures against counts from torch's FLOP counter and from real DDP."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from itercast_schemas.nodes import TensorRole
from itercast_tracegen.options import ExportOptions
from itercast_tracegen.pytorch import trace_factory
from shared_data import shared_file
from tracegen.pytorch.helpers import flops, gradients

QUICK_MODELS = ["resnet50", "bert", "gpt2", "t5", "gnmt", "dlrm", "llamatiny", "mixtraltiny"]
SLOW_MODELS = [
    *("llama8b", "llama70b", "llama405b", "mixtral", "qwenmoe", "llama8b_lora"),
    *("llama8b_ckpt_nonreentrant", "llama8b_ckpt_reentrant", "llama8b_autocast"),
]
# The defaults of these classes are the published models, so no hub is needed.
CONFIGS = {
    "resnet50": lambda: transformers.ResNetConfig(num_labels=1000),
    "bert": lambda: transformers.BertConfig(),
    "gpt2": lambda: transformers.GPT2Config(),
    "t5": lambda: transformers.T5Config(decoder_start_token_id=0),
}


class Gnmt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32000, 1024)
        self.first = nn.LSTM(1024, 1024, bidirectional=True, batch_first=True)
        self.encoder = nn.LSTM(2048, 1024, 3, batch_first=True)
        self.decoder = nn.LSTM(1024, 1024, 4, batch_first=True)
        self.classify = nn.Linear(2048, 32000)

    def forward(self, src, tgt):
        memory = self.encoder(self.first(self.embed(src))[0])[0]
        states = self.decoder(self.embed(tgt))[0]
        context = (states @ memory.mT).softmax(-1) @ memory
        scores = self.classify(torch.cat([states, context], -1))
        return F.cross_entropy(scores.flatten(0, 1), tgt.flatten())


def mlp(*sizes):
    pairs = zip(sizes, sizes[1:], strict=False)  # noqa: RUF007
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())))[:-1]


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(10**6, 64, mode="sum") for _ in range(26))
        self.bottom, self.top = mlp(13, 512, 256, 64), mlp(415, 512, 256, 1)

    def forward(self, dense, idx):
        dense = self.bottom(dense)
        looked_up = [table(bags) for table, bags in zip(self.tables, idx, strict=True)]
        vectors = torch.stack([dense, *looked_up], 1)
        rows, columns = torch.tril_indices(27, 27, -1)
        return self.top(torch.cat([dense, (vectors @ vectors.mT)[:, rows, columns]], 1)).mean()


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 8, bias=False)
        self.up = nn.Linear(8, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x.float())).to(x.dtype)


def build(name, entry):
    if name in ("gnmt", "dlrm"):
        return Gnmt() if name == "gnmt" else Dlrm()
    how, options = entry["construction"], entry["options"]
    if name in CONFIGS:
        config = CONFIGS[name]()
    else:
        config = getattr(transformers, how["config_class"])(**how["config"])
    config.use_cache = False
    model = getattr(transformers, how["cls"])(config).to(getattr(torch, options["dtype"]))
    if "lora" in options:
        model.requires_grad_(False)
        for block in model.model.layers:
            attention = block.self_attn
            attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)
    if "gradient_checkpointing" in options:
        model.gradient_checkpointing_enable(options["gradient_checkpointing"])
    return model


def ddp_buckets(result):
    """A bucket closes once it reaches its cap: 1 MiB for the first, then 25 MiB."""
    buckets = [[]]
    for gradient in gradients(result):
        cap = 2**20 if len(buckets) == 1 else 25 * 2**20
        if sum(member.size_bytes for member in buckets[-1]) >= cap:
            buckets.append([])
        buckets[-1].append(gradient)
    return buckets


@pytest.fixture(scope="module")
def expected():
    return json.loads(shared_file("expected/models.json").read_text())["models"]


def test_every_reference_model_is_listed(expected):
    assert sorted(expected) == sorted(QUICK_MODELS + SLOW_MODELS)


@pytest.mark.parametrize(
    "name", [*QUICK_MODELS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_MODELS)]
)
def test_counts_are_exact(name, expected):
    entry = expected[name]
    inputs = {
        key: torch.ones(form["shape"], dtype=getattr(torch, form["dtype"]))
        for key, form in entry["inputs"].items()
    }
    options = ExportOptions(autocast="autocast" in entry["options"])
    result = trace_factory(lambda: (build(name, entry), inputs), options, name=name)

    weights = [t for t in result.graphs[0].tensors if t.role is TensorRole.PARAMETER]
    assert sum(t.elements for t in weights) == entry["total_params"]
    assert sum(t.elements for t in weights if t.requires_grad) == entry["trainable_params"]
    assert len(gradients(result)) == entry["gradient_tensors"]
    assert sum(g.size_bytes for g in gradients(result)) == entry["gradient_bytes"]
    assert flops(result, "forward") == entry["flops_forward"]
    assert flops(result) == entry["flops_forward_backward"]
    assert result.warnings == ()
    if "ddp" in entry:
        buckets = ddp_buckets(result)
        sizes = [sum(g.size_bytes for g in bucket) for bucket in buckets]
        assert sizes == entry["ddp"]["rebuilt_bucket_bytes"]
        assert [[g.name for g in b] for b in buckets] == entry["ddp"]["rebuilt_bucket_params"]
