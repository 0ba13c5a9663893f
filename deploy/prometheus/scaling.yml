# Says which role needs more engines, for each pool and model. docs/monitoring.md explains its use.
# vLLM's metrics need the labels `role`, `pool` and `model`, which prometheus.yml gives them.
groups:
  - name: kvlink-scaling
    rules:
      # The share of the prefillers' cache that holds finished prompts, until decoders read them.
      - record: kvlink:held_kv
        expr: avg by (pool, model) (avg_over_time(kvlink_held_kv_ratio[1m]))

      - record: kvlink:waiting
        expr: sum by (role, pool, model) (avg_over_time(vllm:num_requests_waiting{role!=""}[1m]))

      # Slow decoders fill the prefillers' cache, and requests then queue at the prefillers too.
      # More prefillers would only hold more, so that queue counts as the decoders'.
      - record: kvlink:waiting_for_held_kv
        expr: kvlink:waiting{role="prefill"} * on (pool, model) (kvlink:held_kv > bool 0.5)

      - record: kvlink:backlog
        expr: >-
          kvlink:waiting{role="prefill"} - on (pool, model) group_left () kvlink:waiting_for_held_kv
          or kvlink:waiting{role="decode"} + on (pool, model) group_left () kvlink:waiting_for_held_kv
          or kvlink:waiting

      # A prefill can begin and end within a step, which vLLM's gauge never sees. The time that
      # prefills take in each second is the mean number that run.
      - record: kvlink:demand
        expr: >-
          kvlink:backlog + on (role, pool, model) (
          sum by (role, pool, model) (rate(vllm:request_inference_time_seconds_sum{role="prefill"}[1m]))
          or sum by (role, pool, model) (avg_over_time(vllm:num_requests_running{role!=""}[1m])))
