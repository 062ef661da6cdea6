"""Models. Each is a plain single-device module in a file of its own, which is imported when it is used."""

_CLASSES = {
    "wide_and_deep": "WideAndDeep",
    "deepfm": "DeepFM",
    "dlrm": "DLRM",
    "dcn": "DCN",
    "dcn_v2": "DCNv2",
    "xdeepfm": "XDeepFM",
    "masknet": "MaskNet",
    "wukong": "WuKong",
    "multi_tower": "MultiTower",
    "din": "DIN",
    "rocket_launching": "RocketLaunching",
}
_MULTI_TASK_CLASSES = {
    "shared_bottom": "SharedBottom",
    "mmoe": "MMoE",
    "ple": "PLE",
    "dbmtl": "DBMTL",
    "dc2vr": "DC2VR",
    "pepnet": "PEPNet",
}
MODEL_TYPES = {kind: f"trainer.models.ranking.{kind}:{name}" for kind, name in _CLASSES.items()}
MODEL_TYPES |= {kind: f"trainer.models.multitask.{kind}:{name}" for kind, name in _MULTI_TASK_CLASSES.items()}
RETRIEVAL_TYPES = {kind: f"trainer.models.retrieval.{kind}:{kind.upper()}" for kind in ("dssm", "dat", "mind", "tdm")}
NEXT_ITEM_TYPES = {"hstu": "trainer.models.sequential.hstu:HSTU", "sasrec": "trainer.models.sequential.sasrec:SASRec"}
TIMELINE_TYPES = NEXT_ITEM_TYPES | {"dlrm_hstu": "trainer.models.sequential.dlrm_hstu:DLRMHSTU"}
ALL_TYPES = MODEL_TYPES | RETRIEVAL_TYPES | TIMELINE_TYPES
