"""Two ways to look ids up in sharded tables and to update their rows.

base               `TableBackend`: what both offer
torchrec_tables    tables in the ranks' memory, sharded by torchrec
parameter_server   tables on servers or in files, whose rows are pulled and whose gradients are pushed
"""
