"""Metrics, as accumulators that take scored rows a batch at a time, in bounded memory. They need no torch.

Each rank accumulates its own rows, and the accumulators are merged at the end.

    registry     the `Metric` base class, and the lookup of metrics by name
    binary       AUC, log loss, calibration and the other metrics of a 0/1 label
    non_binary   the metrics of a numeric label, and of a label of several classes
    pairwise     GAUC and xAUC, which compare pairs of rows
    group_rows   the base of the metrics that need each group's rows together
    top_k        recall, NDCG and the other metrics of a retrieval model's lists

Every file here is imported by the registry, so a new metric needs only its own file.
"""
