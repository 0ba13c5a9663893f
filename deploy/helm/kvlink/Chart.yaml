apiVersion: v2
name: kvlink
description: KVLink's sidecar on each node, for vLLM's prefill/decode disaggregation
type: application
version: 0.2.0
appVersion: "0.2.0"
