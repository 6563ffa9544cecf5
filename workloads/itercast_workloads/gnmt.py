"""A translator in the style of GNMT (Wu et al., 2016), with dot-product attention at the top."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itercast_workloads.language import SequenceModel, embedding_table, token_example, token_loss
from itercast_workloads.workload import Example

_lstm = partial(nn.LSTM, batch_first=True)


def _run_stack(layers: nn.ModuleList, x: Tensor) -> Tensor:
    for layer in layers:
        x, _ = layer(x)
    return x


class Attention(nn.Module):
    """One head without projections. Returns each decoder state beside its context."""

    def forward(self, states: Tensor, memory: Tensor) -> Tensor:
        memory = memory.unsqueeze(1)
        context = F.scaled_dot_product_attention(states.unsqueeze(1), memory, memory)
        return torch.cat((states, context.squeeze(1)), dim=-1)


class Gnmt(SequenceModel):
    def __init__(self, hidden: int, layers: int, vocab: int) -> None:
        super().__init__()
        self.tokens = embedding_table(vocab, hidden)
        self.encoder = nn.ModuleList(
            [_lstm(hidden, hidden, bidirectional=True), _lstm(2 * hidden, hidden)]
        )
        self.encoder.extend(_lstm(hidden, hidden) for _ in range(layers - 2))
        self.decoder = nn.ModuleList(_lstm(hidden, hidden) for _ in range(layers))
        self.attention = Attention()
        self.head = nn.Linear(2 * hidden, vocab)

    def forward(self, target: Tensor, labels: Tensor, source: Tensor) -> Tensor:
        memory = _run_stack(self.encoder, self.tokens(source))
        states = _run_stack(self.decoder, self.tokens(target))
        return token_loss(self.head(self.attention(states, memory)), labels)


def build(*, batch: int, seq_len: int, hidden: int, layers: int, vocab: int) -> Example:
    """Source and target are both `seq_len` long. The target's tokens are the ones counted."""
    model, inputs = token_example(
        Gnmt(hidden, layers, vocab), batch=batch, seq_len=seq_len, vocab=vocab
    )
    return model, (*inputs, torch.randint(vocab, (batch, seq_len)))
