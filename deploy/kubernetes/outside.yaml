# An address for each NATS server, for the nodes and gates outside Kubernetes.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Service
    metadata: { name: nats-0-outside }
    spec:
      type: LoadBalancer
      selector: { statefulset.kubernetes.io/pod-name: nats-0 }
      ports: [{ name: clients, port: 4222 }]
  - apiVersion: v1
    kind: Service
    metadata: { name: nats-1-outside }
    spec:
      type: LoadBalancer
      selector: { statefulset.kubernetes.io/pod-name: nats-1 }
      ports: [{ name: clients, port: 4222 }]
  - apiVersion: v1
    kind: Service
    metadata: { name: nats-2-outside }
    spec:
      type: LoadBalancer
      selector: { statefulset.kubernetes.io/pod-name: nats-2 }
      ports: [{ name: clients, port: 4222 }]
