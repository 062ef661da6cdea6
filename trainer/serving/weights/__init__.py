"""An export's weights in memory.

tables   the embedding tables, unsharded, and the interface that sharded ones share
dense    the dense part: a module, or a compiled program
forward  takes a batch through both
"""
