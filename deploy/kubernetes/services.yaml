# The four core services. They are in one list so that they can share their settings.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: router }
    spec:
      replicas: 2
      selector: { matchLabels: &router { app.kubernetes.io/name: router } }
      template:
        metadata: { labels: *router }
        spec:
          <<: &pod
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              fsGroup: 900
              seccompProfile: { type: RuntimeDefault }
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector: {}
                matchLabelKeys: [app.kubernetes.io/name]
          containers:
            - <<: &container
                name: batchbus
                image: batchbus
                env:
                  - { name: BATCHBUS_CREDENTIAL, value: /secret/credential.json }
                  - { name: BATCHBUS_HEALTH, value: "0.0.0.0:8081" }
                  - { name: BATCHBUS_WEB, value: "0.0.0.0:8080" }
                  - { name: TMPDIR, value: /var/lib/batchbus } # The root is read-only.
                # There is no liveness probe: /healthz fails while the bus is away, which a restart would not mend.
                readinessProbe:
                  httpGet: { path: /healthz, port: 8081 }
                  timeoutSeconds: 5
                resources:
                  requests: { cpu: 250m, memory: 512Mi }
                securityContext:
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities: { drop: [ALL] }
                volumeMounts:
                  - { name: secret, mountPath: /secret, readOnly: true }
                  - { name: cache, mountPath: /var/lib/batchbus }
              command: [batchbus, serve, router]
          volumes:
            - &cache { name: cache, emptyDir: {} }
            - { name: secret, secret: { secretName: batchbus-router, defaultMode: 0440 } }

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: planner }
    spec:
      replicas: 2
      selector: { matchLabels: &planner { app.kubernetes.io/name: planner } }
      template:
        metadata: { labels: *planner }
        spec:
          <<: *pod
          containers:
            - { <<: *container, command: [batchbus, serve, planner] }
          volumes:
            - *cache
            - { name: secret, secret: { secretName: batchbus-planner, defaultMode: 0440 } }

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: negotiator }
    spec:
      replicas: 2
      selector: { matchLabels: &negotiator { app.kubernetes.io/name: negotiator } }
      template:
        metadata: { labels: *negotiator }
        spec:
          <<: *pod
          containers:
            - { <<: *container, command: [batchbus, serve, negotiator] }
          volumes:
            - *cache
            - { name: secret, secret: { secretName: batchbus-negotiator, defaultMode: 0440 } }

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: aggregator }
    spec:
      replicas: 2
      selector: { matchLabels: &aggregator { app.kubernetes.io/name: aggregator } }
      template:
        metadata: { labels: *aggregator }
        spec:
          <<: *pod
          containers:
            - { <<: *container, command: [batchbus, serve, aggregator] }
          volumes:
            - *cache
            - { name: secret, secret: { secretName: batchbus-aggregator, defaultMode: 0440 } }

  - apiVersion: v1
    kind: Service
    metadata: { name: web }
    spec:
      selector: *aggregator
      ports: [{ name: web, port: 8080 }]
