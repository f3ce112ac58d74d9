"""Attention with the user's own scores and masks, and a cache of keys and values in pages."""

from refcomp.attention.flex import BlockMask, create_block_mask, flex_attention
from refcomp.attention.paged import PagedKVCache

__all__ = ["BlockMask", "PagedKVCache", "create_block_mask", "flex_attention"]
