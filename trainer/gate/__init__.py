"""Decides which registered version is the champion, and which days a model may train on.

- `rules`: the decisions, as pure functions of evaluation results.
- `champions`: moves the champion alias. `rollback`: moves it back. `expiry`: removes old versions.
- `usual_auc`, `vetting`: find broken days, on which the champion scores far below its usual AUC.
- `challenger_eval`: evaluates a new version beside the champion. `promotion`: `recmill promote`, which acts on that.
"""
