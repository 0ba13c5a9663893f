import routed


def test_the_load_benchmark_runs_and_moves_kv(tiny_model):
    shape = routed.Shape(1, 1, concurrency=2, seconds=1, turns=2, executor="uni")
    result = routed.compare(["KVLink"], tiny_model, shape)["KVLink"].figures()
    assert result["errors"] == 0
    assert result["share of prompt tokens that came by NIXL"] == 1
