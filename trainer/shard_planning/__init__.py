"""Decides how many buckets of each table go to each device, for training and serving alike. It needs no torch.

bucket_plan  splits tables in proportion to the devices' memory
bin_packing  the integer programs that it falls back on when memory is tight
"""
