"""`kvlink feed`: keeps a router told of the serving set.

The daemon imports only `reports`, which does not need the extra `routers`.
"""
