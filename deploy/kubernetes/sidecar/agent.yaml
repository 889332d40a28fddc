apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: agent}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      enableServiceLinks: false
      initContainers:
        - name: materializer
          restartPolicy: Always # Makes it a sidecar: started before the agent, and stopped after it.
          image: materializer:0.1.0
          # The kubelet's probes come to the pod's address, so loopback would not do.
          args: [run, --http, "0.0.0.0:9464", --http-tokens, /etc/materializer/tokens.toml]
          envFrom:
            - configMapRef: {name: materializer}
          env:
            - name: MATERIALIZER_REDIS
              valueFrom:
                secretKeyRef: {name: materializer, key: redis}
            - name: MEMORY_TOKEN
              valueFrom:
                secretKeyRef: {name: materializer, key: token}
          ports:
            - {name: memory, containerPort: 9464}
          # Later containers wait for this probe, so it must need none of them. /livez needs nothing, where
          # /readyz would wait for ever for a proxy or a Redis in this pod.
          startupProbe:
            httpGet: {path: /livez, port: memory}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          # No readiness probe: it would take every agent out of service whenever the replica catches up.
          livenessProbe:
            httpGet: {path: /livez, port: memory}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tokens, mountPath: /etc/materializer, readOnly: true}
      containers:
        - name: agent
          image: registry.example/your-agent:1
          env:
            - {name: MEMORY_URL, value: "http://127.0.0.1:9464/v1/memory"}
            - name: MEMORY_TOKEN
              valueFrom:
                secretKeyRef: {name: materializer, key: token}
      volumes:
        - name: tokens
          configMap: {name: materializer-tokens}
