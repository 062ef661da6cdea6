"""The types of feature. Each is one file, with its options and its computation."""

from features.operators.base import Feature
from features.operators.bool_mask import BoolMaskFeature
from features.operators.calendar import CalendarFeature
from features.operators.combine import CombineFeature
from features.operators.combo import ComboFeature
from features.operators.cross import CrossFeature
from features.operators.expr import ExprFeature
from features.operators.history import HistoryFeature
from features.operators.id import IdFeature
from features.operators.kv_dot import KvDotFeature
from features.operators.lookup import LookupFeature
from features.operators.match import MatchFeature
from features.operators.overlap import OverlapFeature
from features.operators.python import PythonFeature
from features.operators.raw import RawFeature
from features.operators.timeline import TimelineFeature
from features.operators.tokenize import TokenizeFeature
from features.operators.windows import CountFeature, RateFeature, SumFeature

TYPES: dict[str, type[Feature]] = {
    "id": IdFeature,
    "raw": RawFeature,
    "combo": ComboFeature,
    "cross": CrossFeature,
    "lookup": LookupFeature,
    "match": MatchFeature,
    "expr": ExprFeature,
    "overlap": OverlapFeature,
    "kv_dot": KvDotFeature,
    "bool_mask": BoolMaskFeature,
    "combine": CombineFeature,
    "tokenize": TokenizeFeature,
    "calendar": CalendarFeature,
    "python": PythonFeature,
    "history": HistoryFeature,
    "timeline": TimelineFeature,
    "count": CountFeature,
    "sum": SumFeature,
    "rate": RateFeature,
}
