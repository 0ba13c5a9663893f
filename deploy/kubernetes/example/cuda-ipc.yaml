# Lets engines on one node move KV by CUDA IPC, over NVLink or PCIe. Each must then see the other's
# process and GPU, so each can reach every process and device of its node.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: each-engine
spec:
  template:
    spec:
      hostPID: true
      containers:
        - name: vllm
          securityContext: {privileged: true}
          # vLLM must keep to the GPUs that the device plugin, by default, names in this variable.
          command:
            - sh
            - -c
            - export CUDA_VISIBLE_DEVICES="${NVIDIA_VISIBLE_DEVICES:?}"; exec "$@"
            - sh
            - kvlink
            - run
            - --role=$(ROLE)
            - --
            - vllm
            - serve
            - $(MODEL)
