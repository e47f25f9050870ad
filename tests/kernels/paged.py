"""Compares a decode kernel with SDPA, on a cache whose pages are shuffled and whose unwritten slots hold NaN."""

import torch
import torch.nn.functional as F

from lit_rlhf.kernels.ops import PageTable

PAGE = 16
# Each group has a prompt length, and the cached tokens of each of its rows. The last row is padding.
GROUPS = [(1, [0]), (210, [7 * row % 31 for row in range(13)]), (3, [16, 47]), (0, [0])]


class RandomCache:
    """A paged KV cache that holds random keys and values for the rows of `groups`.

    Attributes:
        tensor: The keys and values, (2, key heads, slots, D).
        fields: For each row, the numbers of `PageTable.rows`.
        pages: For each row, its pages.
        row_slots: For each row, the slots that it attends to. The last is for its new token.
    """

    def __init__(self, groups, key_heads, width, dtype, common):
        self.generator = torch.Generator().manual_seed(0)
        self._common = common
        self.prompt_pages = max(prompt for prompt, _ in groups) // PAGE + 1
        own_pages = max(max(members) for _, members in groups) // PAGE + 1
        total_pages = sum(len(members) for _, members in groups) * (self.prompt_pages + own_pages)
        self._free = iter((1 + torch.randperm(total_pages, generator=self.generator)).tolist())
        self.tensor = torch.full((2, key_heads, (1 + total_pages) * PAGE, width), torch.nan, dtype=dtype)

        self.fields = []
        self.pages = []
        self.row_slots = []
        for prompt, members in groups:
            shared, prompt_slots = self._fill(self.prompt_pages, prompt, is_padding=prompt == 0)
            for member, cached in enumerate(members):
                pages, slots = self._fill(own_pages, cached, is_padding=prompt == 0)
                self.fields.append((prompt, cached, member, len(members)))
                self.pages.append(shared + pages)
                self.row_slots.append(prompt_slots[:prompt] + slots[: cached + 1])

    def noise(self, *shape):
        drawn = torch.randn(*shape, self.tensor.shape[-1], generator=self.generator)
        drawn[..., 0] += self._common
        return drawn.to(self.tensor.dtype)

    def page_table(self, device):
        fields = torch.tensor(self.fields).T.contiguous()
        return PageTable(fields.to(device), torch.tensor(self.pages).to(device), self.prompt_pages, PAGE)

    def _fill(self, count, tokens, is_padding):
        """Take `count` pages, and write their first `tokens` slots. Return the pages and all of their slots."""
        pages = [next(self._free) for _ in range(count)]
        if is_padding:
            pages = [0] * count
        slots = [pages[position // PAGE] * PAGE + position % PAGE for position in range(count * PAGE)]
        self.tensor[:, :, slots[:tokens]] = self.noise(2, self.tensor.shape[1], tokens)
        return pages, slots


def visible_slots(slots, window, chunked):
    if chunked:
        return slots[(len(slots) - 1) // window * window :]
    if window:
        return slots[-window:]
    return slots


def sdpa_in_fp64(query, keys_and_values, cap, sinks):
    """Return the output (heads, D) of one query (heads, 1, D) over (2, key heads, tokens, D)."""
    heads, _, width = query.shape
    keys, values = keys_and_values.double().repeat_interleave(heads // keys_and_values.shape[1], 1)
    scores = query.double() @ keys.mT * width**-0.5
    capping = None
    if cap:
        capping = cap * (scores / cap).tanh() - scores
    output = F.scaled_dot_product_attention(query.double(), keys, values, capping)[:, 0]
    if sinks is not None:
        output *= 1 - torch.cat([scores[:, 0], sinks[:, None]], 1).softmax(1)[:, -1:]
    return output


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
    """Check a kernel's output, and what it stores. `common` is a feature of all queries and keys, for large scores."""
    paged = RandomCache(groups, key_heads, width, dtype, common)
    query, key, value = (paged.noise(len(paged.fields), count, 1) for count in (heads, key_heads, key_heads))
    sinks = device_sinks = None
    if has_sinks:
        sinks = 2 * torch.randn(heads, generator=paged.generator)
        device_sinks = sinks.to(device)
    expected_cache = paged.tensor.clone()
    cache = paged.tensor.to(device)
    new = tuple(tensor.to(device) for tensor in (query, key, value))
    settings = (width**-0.5, window, cap, chunked, device_sinks)
    output = attend(new, list(cache), paged.page_table(device), settings).cpu()

    assert output.isfinite().all()
    for row, slots in enumerate(paged.row_slots):
        prompt_length = paged.fields[row][0]
        if prompt_length == 0:  # This row is padding.
            continue
        expected_cache[:, :, slots[-1]] = torch.stack([key[row, :, 0], value[row, :, 0]])
        expected = sdpa_in_fp64(query[row], expected_cache[:, :, visible_slots(slots, window, chunked)], cap, sinks)
        assert (output[row, 0] - expected).abs().max() <= tolerance * expected.abs().max(), row
    torch.testing.assert_close(cache.cpu()[:, :, PAGE:], expected_cache[:, :, PAGE:], rtol=0, atol=0, equal_nan=True)
