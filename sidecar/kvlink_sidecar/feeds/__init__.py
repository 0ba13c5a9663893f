"""`kvlink feed`: keeps a router told of the serving set. It needs the extra `routers`."""
