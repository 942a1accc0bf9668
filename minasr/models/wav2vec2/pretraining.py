"""wav2vec2's pre-training: mask spans of frames, and tell each one's quantised code from those of other frames.

Baevski et al., 2020, "wav2vec 2.0", section 3. Gumbel-softmax: Jang et al., 2017, "Categorical Reparameterization".

Shapes: M masked frames in the batch, G code groups, K codes in each, N negatives.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.masking import random_spans, to_device
from minasr.core.types import Batch, Output
from minasr.core.wav2vec2 import Wav2Vec2, Wav2Vec2Config

MASK_SHARE = 0.65  # as in the paper. The config's own share is the much lighter one, for fine-tuning.
FIRST_TEMPERATURE, LAST_TEMPERATURE = 2.0, 0.5


@dataclass
class PretrainConfig(Wav2Vec2Config):
    num_codevector_groups: int = 2
    num_codevectors_per_group: int = 320
    codevector_dim: int = 256
    proj_codevector_dim: int = 256
    num_negatives: int = 100
    contrastive_logits_temperature: float = 0.1
    diversity_loss_weight: float = 0.1
    feat_quantizer_dropout: float = 0.0


class GumbelQuantizer(nn.Module):
    """Product quantisation: one code from each group, joined, so G small codebooks give K ** G targets."""

    def __init__(self, config: PretrainConfig) -> None:
        super().__init__()
        self.groups, codes = config.num_codevector_groups, config.num_codevectors_per_group
        self.codevectors = nn.Parameter(torch.rand(1, self.groups * codes, config.codevector_dim // self.groups))
        self.weight_proj = nn.Linear(config.conv_dim[-1], self.groups * codes)
        nn.init.normal_(self.weight_proj.weight)  # large, so that the features choose and not the noise
        nn.init.zeros_(self.weight_proj.bias)

    def forward(self, features: Tensor, noise: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """(M, C) -> (M, code width) vectors, their (M, G) indices, and the perplexity: the codes in use."""
        logits = self.weight_proj(features).float().unflatten(1, (self.groups, -1))  # (M, G, K)
        noisy = logits + noise if self.training else logits
        indices = noisy.argmax(dim=-1)
        choice = usage = torch.zeros_like(logits).scatter_(-1, indices[..., None], 1.0)
        if self.training:
            soft = (noisy / temperature).softmax(dim=-1)
            choice = choice + (soft - soft.detach())  # straight-through Gumbel-softmax
            usage = logits.softmax(dim=-1)
        probs = usage.mean(dim=0)  # (G, K)
        entropy = -(probs * probs.clamp(min=1e-30).log()).sum(dim=-1)
        perplexity = entropy.exp().sum()
        codebooks = self.codevectors[0].unflatten(0, (self.groups, -1))
        return torch.einsum("mgk,gkd->mgd", choice, codebooks).flatten(1), indices, perplexity


def sample_negatives(masked_counts: list[int], negatives: int) -> Tensor:
    """(M, N) indices into the masked frames: for each, others from the same clip, with replacement."""
    rows, first = [], 0
    for count in filter(None, masked_counts):
        steps = torch.randint(1, count, (count, negatives))
        rows.append(first + (torch.arange(count)[:, None] + steps) % count)
        first += count
    return torch.cat(rows)


def cosine_similarity(context: Tensor, targets: Tensor, candidates: Tensor, masked_counts: list[int]) -> Tensor:
    """(M, 1 + N): between each context vector and the targets at its `candidates`."""
    # Candidates come from the same clip, so one matmul a clip gives them all without gathering N vectors a frame.
    context, targets = F.normalize(context.float()), F.normalize(targets.float())
    rows, first = [], 0
    for count in masked_counts:
        clip = slice(first, first + count)
        with torch.autocast(context.device.type, enabled=False):  # the temperature would multiply its errors by ten
            rows.append((context[clip] @ targets[clip].T).gather(1, candidates[clip] - first))
        first += count
    return torch.cat(rows)


class Wav2Vec2ForPreTraining(nn.Module):
    def __init__(self, config: PretrainConfig) -> None:
        super().__init__()
        self.config, self.hop = config, config.hop
        self.wav2vec2 = Wav2Vec2(config)
        self.dropout_features = nn.Dropout(config.feat_quantizer_dropout)
        self.quantizer = GumbelQuantizer(config)
        self.project_hid = nn.Linear(config.hidden_size, config.proj_codevector_dim)
        self.project_q = nn.Linear(config.codevector_dim, config.proj_codevector_dim)

    def forward(self, batch: Batch, layer_states: bool = False) -> Output:
        """Draw all that is random, then compute the objective."""
        config = self.config
        features, frames = self.wav2vec2.feature_extractor(batch.audio, batch.audio_lengths)
        span = max(config.mask_time_length, 2)  # a masked frame needs another as its negative
        mask = random_spans(frames, features.shape[1], MASK_SHARE, span, min_spans=2)  # (B, T)
        mask[~mask.any(dim=1) & (frames >= span), :span] = True  # every clip has something to predict
        negatives = sample_negatives(mask.sum(dim=1).tolist(), config.num_negatives)
        shape = len(negatives), config.num_codevector_groups, config.num_codevectors_per_group
        gumbel_noise = -torch.empty(shape, device=features.device).exponential_().clamp(min=1e-20).log()
        temperature = FIRST_TEMPERATURE * (LAST_TEMPERATURE / FIRST_TEMPERATURE) ** batch.progress
        return self.objective(features, frames, mask, negatives, gumbel_noise, temperature, layer_states)

    def objective(
        self,
        features: Tensor,
        frames: Tensor,
        mask: Tensor,
        negatives: Tensor,
        noise: Tensor,
        temperature: float,
        layer_states: bool = False,
    ) -> Output:
        """InfoNCE, plus a diversity loss. The output's logits are (M, 1 + N), with the positive first."""
        config, device = self.config, features.device
        masked = to_device(mask.flatten().nonzero()[:, 0], device)  # (M,)
        x, normalized = self.wav2vec2.feature_projection(features)
        x = torch.where(to_device(mask, device)[..., None], self.wav2vec2.masked_spec_embed, x)
        states: list[Tensor] | None = [] if layer_states else None
        hidden = self.wav2vec2.encoder(x, frames, states)
        context_vectors = self.project_hid(hidden.flatten(0, 1)[masked])
        true_features = self.dropout_features(normalized.flatten(0, 1)[masked])
        codes, code_ids, perplexity = self.quantizer(true_features, noise, temperature)

        positives = torch.arange(len(negatives))[:, None]
        candidates = to_device(torch.cat([positives, negatives], dim=1), device)  # (M, 1 + N)
        similarity = cosine_similarity(context_vectors, self.project_q(codes), candidates, mask.sum(dim=1).tolist())
        same_as_positive = (code_ids[candidates] == code_ids[:, None]).all(dim=-1)
        same_as_positive[:, 0] = False
        logits = (similarity / config.contrastive_logits_temperature).masked_fill(same_as_positive, -torch.inf)

        count = len(logits)
        contrastive_loss = -logits.log_softmax(dim=1)[:, 0].sum()
        all_codes = config.num_codevector_groups * config.num_codevectors_per_group
        diversity_loss = (1 - perplexity / all_codes) * count  # falls as more of the codes are used
        # After a codebook collapse every negative equals the positive, and that does not count as correct.
        correct = ((logits.argmax(dim=1) == 0) & ~same_as_positive[:, 1:].all(dim=1)).sum()
        metrics = {"contrastive_loss": contrastive_loss, "accuracy": correct, "perplexity": perplexity * count}
        loss_sum = contrastive_loss + config.diversity_loss_weight * diversity_loss
        return Output(loss_sum, count, logits, hidden, frames, metric_sums=metrics, layer_states=states)
