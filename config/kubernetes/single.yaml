# One relay, with its queue on a volume. docs/containers.md has the steps that go with it.
# This file has been checked against Kubernetes' schemas, and its settings by the relay. It has not been run on a cluster.

apiVersion: v1
kind: Service
metadata:
  name: relay
spec:
  selector:
    app.kubernetes.io/name: relay
  ports:
    - {name: smtp, port: 25, targetPort: smtp}
    - {name: http, port: 2580, targetPort: http}
---
# Only the pods of this namespace that have this label can connect, if the network plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: relay
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: relay
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              relay-client: "true"
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: relay
spec:
  serviceName: relay
  # Each further replica would have a separate queue. To share one, use cluster.yaml.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: relay
  template:
    metadata:
      labels:
        app.kubernetes.io/name: relay
    spec:
      automountServiceAccountToken: false
      # Keep this above the stop hook and stop_timeout together.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10025
        runAsGroup: 10025
        fsGroup: 10025
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: relay
          image: registry.example.com/relay:0.1.0
          ports:
            - {name: smtp, containerPort: 2525}
            - {name: http, containerPort: 2580}
          env:
            - {name: RELAY__HOSTNAME, value: relay.example.com}
            # Add your pods' network, so that they need no login.
            - {name: RELAY__LISTENERS__0__TRUSTED_NETWORKS, value: 127.0.0.1}
            # The volume itself belongs to root, so the relay makes a private folder in it.
            - {name: RELAY__DATA_DIR, value: /var/lib/relay/data}
            - {name: RELAY__LOG__FORMAT, value: json}
          envFrom:
            - secretRef: {name: relay, optional: true}
          # An upgrade migrates the queue before the port opens.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
          # The queue outlives the pod, so nothing is drained. Clients are served until the Service has
          # dropped the pod, and SIGTERM then finishes the mail in flight.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/relay}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
