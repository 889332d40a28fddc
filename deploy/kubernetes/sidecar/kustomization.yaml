# Region a, and an agent with one more of that replica's workers in its pod. Needs Kubernetes 1.29 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: memory-a
resources: [../region-a, agent.yaml]
configMapGenerator:
  - name: materializer-tokens
    files: [tokens.toml]
