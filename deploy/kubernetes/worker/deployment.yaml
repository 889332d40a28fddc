apiVersion: apps/v1
kind: Deployment
metadata:
  name: materializer
spec:
  replicas: 2
  # A new pod is ready at once on the lease of the old ones. This gives it time to refuse a bad set-up.
  minReadySeconds: 30
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: materializer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: materializer}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: materializer}
      containers:
        - name: materializer
          image: materializer:0.1.0
          args: [run, --http, "0.0.0.0:9464"]
          envFrom:
            - configMapRef: {name: materializer}
          env:
            - name: MATERIALIZER_REDIS
              valueFrom:
                secretKeyRef: {name: materializer, key: redis}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: scratch, mountPath: /tmp} # For snapshots, which hold content: so it is in memory.
      volumes:
        - name: scratch
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
