"""Arrow columns as typed values.

- `arrays`, `values` and `ragged` convert Arrow arrays, and `names` finds a table's columns.
- `column` reads a raw column as ids or numbers; `times`, `digit_dates` and `days` read it as times and days.
- `hashing` turns ids into keys, `digests` fingerprints data, and `side_table` joins in memory.
"""
