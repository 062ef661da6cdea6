"""The types of feature. Each is one file, with its options and its computation."""

from features.operators.base import Feature
from features.operators.multi_input.bool_mask import BoolMaskFeature
from features.operators.multi_input.combo import ComboFeature
from features.operators.multi_input.cross import CrossFeature
from features.operators.multi_input.kv_dot import KvDotFeature
from features.operators.multi_input.lookup import LookupFeature
from features.operators.multi_input.match import MatchFeature
from features.operators.multi_input.overlap import OverlapFeature
from features.operators.point_in_time.history import HistoryFeature
from features.operators.point_in_time.timeline import TimelineFeature
from features.operators.point_in_time.windows import CountFeature, RateFeature, SumFeature
from features.operators.single_input.calendar import CalendarFeature
from features.operators.single_input.combine import CombineFeature
from features.operators.single_input.id import IdFeature
from features.operators.single_input.raw import RawFeature
from features.operators.single_input.tokenize import TokenizeFeature
from features.operators.user_defined.expr import ExprFeature
from features.operators.user_defined.python import PythonFeature

FEATURE_TYPES: dict[str, type[Feature]] = {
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
