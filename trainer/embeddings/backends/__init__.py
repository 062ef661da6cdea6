"""Two ways to look ids up in sharded tables and to update their rows.

base               `TableBackend`: what both offer
torchrec_tables    tables in the ranks' memory, sharded by torchrec
parameter_server   tables whose distinct rows are pulled, and whose gradients are pushed
rank_stores        the stores of such tables, where the ranks hold them and not servers
"""
