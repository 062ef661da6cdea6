"""Computes features from raw rows, with the side tables and point-in-time state that an export carries.

errors         a missing column, and a bad value in a request's context
point_in_time  counts, rates and histories, from the exported state
timelines      timelines, from the exported state or from the rows
schema         which columns rows must or may have, and the plan for a given set of columns
featurizer     carries out that plan, for any feature and any row
precomputed    features that are computed for every key when a model loads
fast_path      the server's quicker way for ordinary requests
"""
