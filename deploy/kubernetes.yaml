# Four shards. docs/scaling.md has the steps, and the URLs that clients use.
apiVersion: v1
kind: Secret
metadata:
  name: replaybank
stringData:
  # The servers refuse to start until this is set.
  token: ""
---
apiVersion: v1
kind: Service
metadata:
  name: replaybank
spec:
  # Headless: clients address each shard by name. A load balancer would change the sampling distribution.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: replaybank}
  ports:
    - {name: http, port: 8470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replaybank
spec:
  serviceName: replaybank
  replicas: 4
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: replaybank}
  template:
    metadata:
      labels: {app.kubernetes.io/name: replaybank}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: replaybank}
      containers:
        - name: server
          image: replaybank:0.1.0 # Build it from the Dockerfile, and push it where the cluster can pull it.
          ports:
            - {name: http, containerPort: 8470}
          env:
            - name: REPLAYBANK_TOKEN
              valueFrom:
                secretKeyRef: {name: replaybank, key: token}
          # Buffers get three quarters of the memory limit.
          resources:
            requests: {cpu: "1", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi}
          # The server answers once it has recovered its buffers.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 32Gi}
