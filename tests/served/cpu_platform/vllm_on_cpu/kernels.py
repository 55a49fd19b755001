"""vLLM's compiled CPU operations for a dense decoder without windows, in plain torch.

A batch is one flat row of tokens. `bounds` says where each of its rows begins, and `requests` which
of the server's requests each row is.
"""

from itertools import pairwise

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_on_cpu import links

__all__ = ["CPUWorker"]

links.stand_in()

torch.ops._C.init_cpu_memory_env = lambda nodes: None


def kernel(function):
    setattr(_cpu_ops, function.__name__, function)


def rows_of(requests, bounds):
    """Each row's number, request, first token and number of tokens."""
    spans = zip(requests.tolist(), pairwise(bounds.tolist()), strict=False)
    return [(row, request, a, b - a) for row, (request, (a, b)) in enumerate(spans)]


@kernel
def gather_block_table_cpu(blocks, gathered, requests, counts, rows):
    for row, request in enumerate(requests.tolist()):
        count = int(counts[request])
        gathered[row, :count] = blocks[request, :count]


@kernel
def compute_slot_mapping_cpu(blocks, slots, requests, bounds, positions, size, enabled, unused):
    slots[:] = unused
    for _, request, first, count in rows_of(requests, bounds) if enabled else ():
        if request >= 0:
            own = positions[first : first + count]
            slots[first : first + count] = size * blocks[request, own // size] + own % size


@kernel
def prepare_prefill_inputs_cpu(ids, for_drafts, requests, bounds, tokens, prompt_lengths, read):
    for _, request, first, count in rows_of(requests, bounds):
        if (start := int(read[request])) < prompt_lengths[request]:
            ids[first : first + count] = tokens[request, start : start + count]


@kernel
def get_prompt_logprobs_token_ids_cpu(total, bounds, requests, read, tokens):
    next_tokens = torch.zeros(total, dtype=torch.long)
    for _, request, first, count in rows_of(requests, bounds):
        start = int(read[request]) + 1
        own = tokens[request, start : start + count]
        next_tokens[first : first + len(own)] = own
    return next_tokens


@kernel
def prepare_pos_seq_lens_cpu(requests, bounds, read, positions, lengths):
    lengths[:] = 0
    for row, request, first, count in rows_of(requests, bounds):
        positions[first : first + count] = int(read[request]) + torch.arange(count)
        lengths[row] = int(read[request]) + count


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, bounds, lengths, prompt_lengths, *_):
    rows = rows_of(requests, bounds)
    for row, request, first, count in rows:
        if lengths[row] > prompt_lengths[request]:
            ids[first + count - 1] = int(last[request])
    return torch.tensor([first + count - 1 for *_, first, count in rows])


@kernel
def post_update_cpu(requests, read, last, seen, drawn, accepted, rejected, bounds, tokens, lengths):
    for row, request in enumerate(requests.tolist()):
        if request >= 0:
            for token in drawn[row].tolist()[: int(accepted[row])]:
                tokens[request, int(lengths[request])] = last[request] = token
                lengths[request] += 1
                if seen is not None:
                    seen[request, token] += 1
            count = 0 if bounds is None else int(bounds[row + 1] - bounds[row])
            read[request] += count - int(rejected[row])


@kernel
def apply_logit_bias_cpu(
    logits, requests, positions, allowed_counts, allowed, counts, ids, bias, *_
):
    for row, request in enumerate(requests.tolist()):
        count = int(counts[request])
        logits[row, ids[request, :count].long()] += bias[request, :count]


@kernel
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, divides, *_):
    noisy = logits.to(torch.float64, copy=True)
    for row, request in enumerate(requests.tolist()):
        if (temperature := float(temperatures[request])) > 0:
            seed = (int(seeds[request]) + 1_000_003 * int(positions[row])) % 2**63
            noise = torch.empty_like(noisy[row])
            noise.exponential_(generator=torch.Generator().manual_seed(seed))
            noisy[row] = noisy[row] / (temperature if divides else 1) - noise.log()
    return noisy.argmax(-1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    """The attention below needs none."""


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    [tokens], size = torch.where(slots >= 0), key_cache.shape[2]
    block, offset = slots[tokens] // size, slots[tokens] % size
    key_cache[block, :, offset], value_cache[block, :, offset] = key[tokens], value[tokens]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **others
):
    assert (others["sliding_window"], others["s_aux"]) == (-1, None) and not others["softcap"]
    size = key_cache.shape[2]
    for row, length, first, count in rows_of(seq_lens, query_start_loc):
        places = torch.arange(length)
        where = block_table[row, places // size].long(), slice(None), places % size
        # Each is [heads, tokens, head size].
        own = (
            t.transpose(0, 1) for t in (query[first:][:count], key_cache[where], value_cache[where])
        )
        visible = places <= places[-count:, None]
        found = torch.nn.functional.scaled_dot_product_attention(
            *own, visible, scale=scale, enable_gqa=True
        )
        output[first : first + count] = found.transpose(0, 1)
