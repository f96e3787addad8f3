"""The few compiled operations that greedy serving needs, in plain PyTorch."""

from importlib import import_module
from importlib.util import find_spec

import torch
from paged import fp8_dtype, paged_attention, rows_of


def patch_bookkeeping(cpu_ops):
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C_cache_ops.concat_and_cache_mla = write_latent_cache
    cpu_ops.cpu_prepack_moe_weight, cpu_ops.cpu_fused_moe = lambda weight, isa: weight, experts
    for name, function in globals().items():
        if name.endswith("_cpu"):
            setattr(cpu_ops, name, function)


def prepare_mrope_positions_cpu(positions, prompts, deltas, states, starts, lengths, computed):
    axes = len(positions)
    for state, rows in rows_of(states.tolist(), starts):
        places = computed[state] + torch.arange(rows.stop - rows.start)
        if computed[state] < lengths[state]:
            positions[:, rows] = prompts[axes * state : axes * (state + 1), places]
        else:
            positions[:, rows] = places + deltas[state]


def use_native_layers(module):
    for layer in vars(module).values():
        if getattr(layer, "__module__", None) == module.__name__ and "forward_cpu" in vars(layer):
            layer.forward_cpu = vars(layer).get("forward_native", layer.forward_native)


def experts(out, x, w13, w2, w13_bias, w2_bias, weights, chosen, activation, *rest):
    """gpt-oss's, whose gates and linear units alternate."""
    assert activation == "swigluoai"
    hidden = torch.einsum("td,efd->tef", x, w13) + w13_bias
    gate, linear = hidden[..., ::2].clamp(max=7), hidden[..., 1::2].clamp(-7, 7)
    every = torch.einsum("tef,edf->ted", gate * (1.702 * gate).sigmoid() * (linear + 1), w2)
    picked = (every + w2_bias).take_along_dim(chosen.long()[..., None], 1)
    out.copy_((picked * weights[..., None]).sum(1))


def write_latent_cache(latent, rotary, cache, slots, *rest):
    live = slots >= 0
    where = slots[live] // cache.shape[1], slots[live] % cache.shape[1]
    cache[where] = torch.cat([latent, rotary], -1)[: len(slots)][live]


def patch_mla_backend(backend):
    def decode(q, k, v, out, lse, table, lengths, logits, splits, scale, *rest, **options):
        starts, mask = torch.arange(len(q) + 1), {"causal": True, "window_size": (-1, -1)}
        paged_attention(q, k, v, out, starts, lengths, table, scale, **mask)

    backend.decode_attention_fwd = decode


def patch_triton_backend(backend):
    backend.unified_attention = paged_attention
    backend.triton_reshape_and_cache_flash = write_cache


def patch_rocm_backend(backend):
    """Its keys are [blocks, Hkv, D/x, tokens, x], and its values [blocks, Hkv, D, tokens]."""

    def write(key, value, key_cache, value_cache, slots, cache_dtype, k_scale, v_scale, shuffle):
        keys, values = key_cache.permute(0, 3, 1, 2, 4), value_cache.permute(0, 3, 1, 2)
        key = key.unflatten(-1, keys.shape[-2:])
        write_cache(key, value, keys, values, slots, cache_dtype, k_scale, v_scale)

    def attend(query, output, key_cache, value_cache, sm_scale, sliding_window, causal, **batch):
        k, v = key_cache.permute(0, 3, 1, 2, 4).flatten(-2), value_cache.permute(0, 3, 1, 2)
        lengths = batch["query_start_loc"], batch["seq_lens"], batch["block_table"]
        mask = {"causal": causal, "window_size": (sliding_window - 1, -1)}
        paged_attention(query, k, v, output, *lengths, sm_scale, **mask)

    backend.PagedAttention.write_to_paged_cache = staticmethod(write)
    backend.chunked_prefill_paged_decode = attend


def patch_aiter_backend(backend):
    def paged_attention_v1(out, workspace, q, k, v, scale, table, starts, lengths, *rest):
        starts = torch.arange(len(lengths) + 1)
        paged_attention(
            q, k, v, out, starts, lengths, table, scale, causal=True, window_size=(-1, -1)
        )

    zeros = torch.zeros
    torch.zeros = lambda *shape, pin_memory=False, **options: zeros(*shape, **options)
    torch.ops._C_cache_ops.reshape_and_cache_flash = write_cache
    torch.ops.aiter.paged_attention_v1 = paged_attention_v1
    patch_unified_backend(backend)


def patch_unified_backend(backend):
    if find_spec("aiter"):
        import_module("aiter.ops.triton.unified_attention").unified_attention = paged_attention


def write_cache(key, value, key_cache, value_cache, slots, cache_dtype, k_scale, v_scale):
    live = (slots >= 0).nonzero()[:, 0]
    where = slots[live] // key_cache.shape[1], slots[live] % key_cache.shape[1]
    for cache, x, scale in ((key_cache, key, k_scale), (value_cache, value, v_scale)):
        dtype = fp8_dtype() if cache.itemsize == 1 else cache.dtype
        cache[where] = (x[live] / scale).to(dtype).view(cache.dtype)


def _length(rows):
    return rows.stop - rows.start


def prepare_prefill_inputs_cpu(ids, lookahead, requests, starts, tokens, prompt_lens, computed):
    for state, rows in rows_of(requests, starts):
        if computed[state] < prompt_lens[state]:
            ids[rows] = tokens[state, computed[state] :][: _length(rows)]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    lengths[: len(requests)] = computed[requests] + starts[: len(requests) + 1].diff()
    for state, rows in rows_of(requests, starts):
        positions[rows] = computed[state] + torch.arange(_length(rows))


def combine_sampled_and_draft_tokens_cpu(
    ids, requests, last, starts, lengths, prompt_lens, *drafts
):
    last_rows = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompt_lens[requests]
    ids[last_rows[decoding]] = last.flatten()[requests[decoding]].to(ids.dtype)
    return last_rows


def gather_block_table_cpu(table, output, requests, *sizes):
    output[: len(requests)] = table[requests]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block, enabled, padding):
    slots.fill_(padding)
    for state, rows in rows_of(requests, starts):
        slots[rows] = table[state, positions[rows] // block] * block + positions[rows] % block


def gumbel_sample_cpu(logits, *for_random_sampling):
    return logits.argmax(-1)


def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    following = torch.zeros(count, dtype=torch.int64)
    for state, rows in rows_of(requests, starts):
        following[rows] = tokens[state, computed[state] + 1 :][: _length(rows)]
    return following


def post_update_cpu(
    requests, computed, last, bins, sampled, counts, rejected, starts, tokens, total
):
    for i, (state, rows) in enumerate(rows_of(requests, starts)):
        computed[state] += _length(rows)
        if counts[i]:
            last[state] = tokens[state, total[state]] = sampled[i, 0]
            total[state] += 1
