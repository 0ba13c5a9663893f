# What each pod needs to use its node's sidecar.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: each-deployment
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # vLLM would take those of a service named vllm for settings.
      securityContext:
        supplementalGroups: [7410]
        seLinuxOptions: {type: spc_t}  # SELinux denies host paths to other containers.
      initContainers:
        # On a new node the pod waits here. vLLM would load its model, give up and start again.
        - name: kvlink
          image: kvlink
          command: [sh, -c, 'trap "exit 1" TERM; until kvlink status; do sleep 2; done']
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kvlink, mountPath: /run/kvlink}
      volumes:
        - name: kvlink
          hostPath: {path: /run/kvlink, type: DirectoryOrCreate}
