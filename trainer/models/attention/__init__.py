"""HSTU's attention, `mask * SiLU(scale * Q K' + bias) / longest @ V`, on sequences that lie end to end.

`dense`, `blocked` and `fused` each have an `attention` with the same arguments and results.
"""
