"""Greedy searches for `--compile` on a GPU, where launching a step's hundreds of small kernels takes most of its time.

A step here changes tensors of fixed shapes in place, and never asks the GPU for a value. So its kernels can be recorded
once, as a CUDA graph, and replayed. They find what the plain searches do, which are the ones to read.

Shapes: B clips, T frames, L tokens, D model width, V vocabulary size.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from minasr.core import seq2seq_decoding, whisper
from minasr.core.layers import KVCache
from minasr.core.masking import to_device
from minasr.core.types import cause_of
from minasr.decoding import transducer as transducer_search
from minasr.fast.replace import is_all_known
from minasr.models.parakeet.transducer import Transducer
from minasr.utils import log

STEPS_BETWEEN_SYNCS = 16
_one_capture = threading.Lock()  # torch records every thread's graph on one stream


class Replayer:
    """Runs steps from a CUDA graph, or as they are once a capture has failed."""

    def __init__(self) -> None:
        self.can_capture = True

    def run(self, step: Callable[[], None], finished: Tensor, most_steps: int) -> None:
        """`step` keeps the (B,) `finished` up to date, and changes nothing for those clips."""
        for done in range(most_steps):
            if done == 1:  # the first has loaded its kernels, which cannot be done while recording
                step = self._captured(step, finished.device)
            step()
            if (done + 1) % STEPS_BETWEEN_SYNCS == 0 and bool(finished.all()):
                break

    def _captured(self, step: Callable[[], None], device: torch.device) -> Callable[[], None]:
        if device.type != "cuda" or not self.can_capture:
            return step
        try:
            graph = torch.cuda.CUDAGraph()
            recording = torch.cuda.graph(graph, capture_error_mode="thread_local")  # other threads are loading audio
            own_stream = torch.cuda.stream(torch.cuda.current_stream(device))  # a failed capture does not go back to it
            with _one_capture, own_stream, recording:
                step()  # which is recorded, and not run
        except torch.OutOfMemoryError:
            raise  # the recogniser then takes smaller batches
        except RuntimeError as error:
            self.can_capture = False
            log.warning(
                "The search could not be captured as a CUDA graph (%s), so it goes on without.", cause_of(error)
            )
            return step
        return graph.replay


class WhisperSearch(Replayer):
    def __call__(
        self, model: Any, cache: KVCache, prompts: Tensor, end: int, max_tokens: int, length_penalty: float
    ) -> list[list[seq2seq_decoding.Hypothesis]]:
        """As `token_search` with one beam, and with the model's suppression as its only filter."""
        device, clips, decoder = prompts.device, len(prompts), model.decoder
        for keys, values in cache.self_kv:  # the masked part is still multiplied by 0, so it must be finite
            keys.zero_(), values.zero_()
        suppress = seq2seq_decoding.suppression(model)
        tokens = torch.full((max_tokens, clips), end, device=device)
        log_probs = torch.zeros(max_tokens, clips, device=device)
        count, newest = torch.zeros(1, dtype=torch.long, device=device), torch.zeros_like(prompts[:, 0])
        finished = torch.zeros(clips, dtype=torch.bool, device=device)

        def choose(logits: Tensor, is_first: bool) -> None:
            scores = logits.float().log_softmax(dim=-1)
            suppress(scores, [[]] if is_first else [[end]])
            best = scores.max(dim=1)
            newest.copy_(best.indices.masked_fill(finished, end))
            tokens.index_copy_(0, count, newest[None]), log_probs.index_copy_(0, count, best.values[None])
            finished.logical_or_(newest == end), count.add_(1)

        choose(model.next_logits(prompts, cache), is_first=True)
        trace = None  # for word times: (L, layers, B, D) queries of the cross-attention
        if cache.cross_queries is not None:
            trace = torch.stack(cache.cross_queries).repeat(max_tokens, 1, 1, 1)
        places = torch.arange(cache.self_kv[0][0].shape[2], device=device)

        def step() -> None:
            position = count + (prompts.shape[1] - 1)
            x = (decoder.embed_tokens(newest) + decoder.embed_positions(position))[:, None]  # (B, 1, D)
            cache.cross_queries = []
            for layer, (all_keys, all_values) in zip(decoder.layers, cache.self_kv, strict=True):
                attention = layer.self_attn
                queries, keys, values = attention.project(layer.self_attn_layer_norm(x))
                all_keys.index_copy_(2, position, keys), all_values.index_copy_(2, position, values)
                x = x + attention.out_proj(attention.attend(queries, all_keys, all_values, (places <= position)[None]))
                x = layer.feed_forward(x + layer.cross_attention(layer.encoder_attn_layer_norm(x), cache))
            if trace is not None:
                trace.index_copy_(0, count, torch.stack(cache.cross_queries)[None])
            choose(model.head(decoder.layer_norm(x)[:, 0]), is_first=False)

        self.run(step, finished, max_tokens - 1)
        found = torch.stack([tokens, log_probs.cumsum(dim=0)]).permute(2, 0, 1).tolist()  # (B, 2, L)
        results = [_hypothesis(row, ids, totals, end, length_penalty) for row, (ids, totals) in enumerate(found)]
        steps = max(len(each.path) for each in results)
        cache.cross_queries = None if trace is None else list(trace[:steps].flatten(0, 1))
        return [[each] for each in results]


def _hypothesis(
    row: int, tokens: list[float], totals: list[float], end: int, length_penalty: float
) -> seq2seq_decoding.Hypothesis:
    length = tokens.index(end) + 1 if end in tokens else len(tokens)
    path = [seq2seq_decoding.Candidate(totals[at], row, int(tokens[at])) for at in range(length)]
    written, total = [each.token for each in path if each.token != end], path[-1].log_prob
    return seq2seq_decoding.Hypothesis(written, total, total / length**length_penalty, end not in tokens, path)


class TransducerSearch(Replayer):
    def __call__(self, model: Any, encoded: Tensor, frames: Tensor) -> list[transducer_search.Hypothesis]:
        """As `greedy_search`. Every clip takes one arc a step, and its prediction moves on only if that is a token."""
        device, (clips, longest, _) = encoded.device, encoded.shape
        most_steps, ends = longest * model.config.max_symbols_per_step, to_device(frames, device)
        durations, rows = to_device(torch.tensor(model.durations), device), torch.arange(clips, device=device)
        predicted, state = model.decoder.step(torch.full_like(rows, model.blank), model.decoder.empty_state(clips))
        times, symbols, count = torch.zeros_like(rows), torch.zeros_like(rows), torch.zeros_like(rows[:1])
        finished = times >= ends
        arcs = torch.zeros(most_steps, 4, clips, device=device)  # the fields of an `Emission`

        def step() -> None:
            tokens, duration_scores = model.log_probs(encoded[rows, times.clamp(max=longest - 1)], predicted)
            log_prob, token = tokens.max(dim=1)
            is_blank = token == model.blank
            duration = durations[torch.where(is_blank, *duration_scores.argmax(dim=2).unbind(1))]
            duration = duration.maximum(is_blank | (symbols + 1 >= model.config.max_symbols_per_step))
            arcs.index_copy_(0, count, torch.stack([token, times, duration, log_prob])[None])
            new_predicted, new_state = model.decoder.step(token, state)
            predicted.copy_(torch.where(is_blank[:, None], predicted, new_predicted))
            state.copy_(torch.where(is_blank[:, None, None, None], state, new_state))
            symbols.add_(1).mul_(duration == 0), times.add_(duration), count.add_(1)
            finished.copy_(times >= ends)

        self.run(step, finished, most_steps)
        results = []
        for own, end in zip(arcs[: int(count)].permute(2, 0, 1).tolist(), frames.tolist(), strict=True):
            taken = [
                transducer_search.Emission(int(token), int(t), int(d), score) for token, t, d, score in own if t < end
            ]
            emissions = tuple(each for each in taken if each.token != model.blank)
            results.append(transducer_search.Hypothesis(emissions, sum(each.log_prob for each in taken)))
        return results


def fixed_shape_search(model: nn.Module) -> Callable[..., Any] | None:
    if type(model) is whisper.Whisper and is_all_known(model.decoder):
        return WhisperSearch()
    return TransducerSearch() if type(model) is Transducer else None
