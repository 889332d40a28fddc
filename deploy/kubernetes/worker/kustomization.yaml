# What every region shares. A region adds the ConfigMap `materializer`, and you make the Secret of that name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, disruption.yaml]
