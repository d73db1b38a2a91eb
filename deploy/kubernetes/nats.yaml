# Three NATS servers, which clients know as nats-0.nats, nats-1.nats and nats-2.nats.
apiVersion: v1
kind: Service
metadata: { name: nats }
spec:
  clusterIP: None
  publishNotReadyAddresses: true # A server is not ready until it has found the others.
  selector: { app.kubernetes.io/name: nats }
  ports:
    - { name: clients, port: 4222 }
    - { name: routes, port: 6222 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: nats }
spec:
  serviceName: nats
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: nats }
  template:
    metadata:
      labels: { app.kubernetes.io/name: nats }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 900
        runAsGroup: 900
        fsGroup: 900
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app.kubernetes.io/name: nats }
      containers:
        - name: nats
          image: nats:2.14.5-alpine
          command: [sh, /nats/run-nats.sh, /store, -m, "8222"]
          # Ready only once its replicas have caught up, so that a rolling update never takes two away.
          readinessProbe:
            httpGet: { path: /healthz, port: 8222 }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: secret, mountPath: /nats, readOnly: true }
            - { name: store, mountPath: /store }
      volumes:
        - name: secret
          secret: { secretName: batchbus-nats, defaultMode: 0440 }
  volumeClaimTemplates:
    - metadata: { name: store }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: nats }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: nats }
---
# The monitoring port has no password, so only the kubelet may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: nats }
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: nats }
  ingress:
    - ports: [{ port: 4222 }]
    - ports: [{ port: 6222 }]
      from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: nats }
