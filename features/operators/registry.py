"""The types of feature. Each is one file, with its options and its computation."""

from features.operators.base import Feature
from features.operators.point_in_time.history import HistoryFeature
from features.operators.point_in_time.timeline import TimelineFeature
from features.operators.point_in_time.windows import CountFeature, RateFeature, SumFeature
from features.operators.stateless.bool_mask import BoolMaskFeature
from features.operators.stateless.calendar import CalendarFeature
from features.operators.stateless.combine import CombineFeature
from features.operators.stateless.combo import ComboFeature
from features.operators.stateless.cross import CrossFeature
from features.operators.stateless.expr import ExprFeature
from features.operators.stateless.id import IdFeature
from features.operators.stateless.kv_dot import KvDotFeature
from features.operators.stateless.lookup import LookupFeature
from features.operators.stateless.match import MatchFeature
from features.operators.stateless.overlap import OverlapFeature
from features.operators.stateless.python import PythonFeature
from features.operators.stateless.raw import RawFeature
from features.operators.stateless.tokenize import TokenizeFeature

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
