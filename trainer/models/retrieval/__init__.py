"""Models that retrieve items from a catalogue for a user: `dssm`, `dat`, `mind` and `tdm`.

`base` has their base classes, `layers` the layers that they share, and `item_tree` the tree that TDM searches.
"""
