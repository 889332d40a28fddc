apiVersion: v1
kind: Service
metadata:
  name: materializer
spec:
  # Readiness is the replica's, so all pods lose it together, which is when the status page is wanted.
  # A read checks the lease itself.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: materializer}
  ports:
    - {name: http, port: 9464, targetPort: http}
