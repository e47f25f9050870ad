"""A decode kernel beside SDPA, on a cache whose pages are shuffled and whose unwritten slots hold NaN."""

import torch
import torch.nn.functional as F

from lit_rlhf.kernels.ops import PageTable

PAGE = 16
# Each group's prompt length, and its rows' cached tokens. The last row is padding.
GROUPS = [(1, [0]), (210, [7 * row % 31 for row in range(13)]), (3, [16, 47]), (0, [0])]


def assert_attends_like_sdpa(
    attend,
    dtype,
    heads,
    key_heads,
    width,
    window,
    cap,
    *,
    tolerance,
    groups=GROUPS,
    device="cpu",
    common=0.0,
    chunked=False,
    has_sinks=False,
):
    """`common` is a feature that all queries and keys share, which makes every score large."""
    generator, rows = torch.Generator().manual_seed(0), sum(len(own) for _, own in groups)
    columns = [max(prompt for prompt, _ in groups) // PAGE + 1, max(max(own) for _, own in groups) // PAGE + 1]
    free = iter((1 + torch.randperm(rows * sum(columns), generator=generator)).tolist())
    cache = torch.full((2, key_heads, (1 + rows * sum(columns)) * PAGE, width), torch.nan, dtype=dtype)

    def noise(*shape):
        drawn = torch.randn(*shape, width, generator=generator)
        drawn[..., 0] += common
        return drawn.to(dtype)

    def filled(count, tokens, is_real):
        pages = [next(free) * is_real for _ in range(count)]
        slots = [pages[at // PAGE] * PAGE + at % PAGE for at in range(count * PAGE)]
        cache[:, :, slots[:tokens]] = noise(2, key_heads, tokens)
        return pages, slots

    table, pages, seen = [], [], []
    for prompt, members in groups:
        shared, prompt_slots = filled(columns[0], prompt, prompt > 0)
        for member, cached in enumerate(members):
            own, slots = filled(columns[1], cached, prompt > 0)
            table.append((prompt, cached, member, len(members)))
            pages.append(shared + own)
            seen.append(prompt_slots[:prompt] + slots[: cached + 1])
    query, key, value = (noise(rows, count, 1) for count in (heads, key_heads, key_heads))
    expected, cache = cache.clone(), cache.to(device)
    on_device = [torch.tensor(table).T.contiguous().to(device), torch.tensor(pages).to(device)]
    new = tuple(each.to(device) for each in (query, key, value))
    sinks = 2 * torch.randn(heads, generator=generator) if has_sinks else None
    settings = (width**-0.5, window, cap, chunked, None if sinks is None else sinks.to(device))
    found = attend(new, list(cache), PageTable(*on_device, columns[0], PAGE), settings).cpu()
    assert found.isfinite().all()
    for row, slots in enumerate(seen):
        if not table[row][0]:
            continue
        expected[:, :, slots[-1]] = torch.stack([key[row, :, 0], value[row, :, 0]])
        visible = slots[(len(slots) - 1) // window * window :] if chunked else slots[-(window or len(slots)) :]
        keys, values = expected[:, :, visible].double().repeat_interleave(heads // key_heads, 1)
        scores = query[row].double() @ keys.mT * width**-0.5
        capping = cap * (scores / cap).tanh() - scores if cap else None
        wanted = F.scaled_dot_product_attention(query[row].double(), keys, values, capping)[:, 0]
        if has_sinks:
            wanted *= 1 - torch.cat([scores[:, 0], sinks[:, None]], 1).softmax(1)[:, -1:]
        assert (found[row, 0] - wanted).abs().max() <= tolerance * wanted.abs().max(), row
    torch.testing.assert_close(cache.cpu()[:, :, PAGE:], expected[:, :, PAGE:], rtol=0, atol=0, equal_nan=True)
