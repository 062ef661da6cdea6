"""Models that attend over a user's timeline of events. Their sequences are jagged, with no padding.

- `jagged`, `stack`, `hstu_layers`: shared parts.
- `next_item`: the base class of `hstu` and `sasrec`, which retrieve the next item.
- `dlrm_hstu`: a ranker.
"""
