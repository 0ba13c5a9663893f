# Two prefillers, a decoder, and a router with its feed, on the chart's sidecars.
# Set the images, the model and the RDMA resource, and then: kubectl apply -k THIS_FOLDER
resources: [prefiller.yaml, decoder.yaml, router.yaml]
images:
  - {name: kvlink, newName: kvlink, newTag: 0.2.0}
  - {name: kvlink-router, newName: kvlink-router, newTag: 0.2.0}
  - {name: vllm-kvlink, newName: vllm-kvlink, newTag: 0.2.0}
configMapGenerator:
  # The engines' environment. A change rolls them.
  - name: engines
    literals: [MODEL=HuggingFaceTB/SmolLM2-135M-Instruct]
patches:
  - {path: engines.yaml, target: {kind: Deployment, labelSelector: kvlink/part=engine}}
  - {path: socket.yaml, target: {kind: Deployment}}
  # Without this, engines on one node use RDMA or TCP. Read the file before you add it.
  # - {path: cuda-ipc.yaml, target: {kind: Deployment, labelSelector: kvlink/part=engine}}
