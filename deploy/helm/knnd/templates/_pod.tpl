{{/* A Deployment and its Service, for the writer or for the replicas. */}}
{{- define "knnd.role" -}}
{{- $values := .root.Values -}}
{{- $release := .root.Release.Name -}}
{{- $replica := eq .role "replica" -}}
{{- $name := ternary (printf "%s-replicas" $release) $release $replica -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ ternary $values.replicas 1 $replica }}
  strategy:
    # One process owns the directory, so the old writer must stop before the new one starts.
    type: {{ ternary "RollingUpdate" "Recreate" $replica }}
  selector:
    matchLabels: {{- include "knnd.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "knnd.labels" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Kubernetes would otherwise set KNND_PORT for a service named knnd.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: knnd
          image: {{ $values.image | quote }}
          command: [knnd, serve]
          args:
            - --http-port=8080
            - --metrics-port=9464
            {{- if $replica }}
            - --read-only
            {{- end }}
            {{- if $values.tls.secret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- if $values.tls.mutual }}
            - --client-ca=/tls/ca.crt
            {{- end }}
            {{- end }}
            {{- if $values.insecure }}
            - --insecure
            {{- end }}
            {{- with $values.threads }}
            - --threads={{ . }}
            {{- end }}
            {{- with $values.dask }}
            - {{ printf "--dask=%s" . | quote }}
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $values.tokenSecret }}
          env:
            - name: KNND_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            - name: KNND_READ_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: read-token, optional: true}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
          # Kubernetes' gRPC probes cannot speak TLS, so they use the port that answers only them.
          # A pod is live at once, and ready when its models and kernels are loaded.
          startupProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 50052, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            timeoutSeconds: 10
            failureThreshold: 6
          {{- $resources := deepCopy $values.resources }}
          {{- if $values.gpus }}
          {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $values.gpus)) }}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: {{ $replica }}}
            # Compiled kernels outlive the pod, so that a rollout does not compile them again.
            - {name: data, mountPath: /cache, subPath: {{ printf "cache/%s" .role | quote }} }
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            {{- if $values.tls.secret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: {{ $values.persistence.existingClaim | default $release }}
        - name: scratch
          emptyDir: {}
        {{- with $values.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  {{- if $replica }}
  # Headless, so that a client given dns:///NAME:50051 balances over every replica.
  clusterIP: None
  {{- end }}
  selector: {{- include "knnd.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8080, targetPort: http}
{{- end }}

{{- define "knnd.labels" -}}
app.kubernetes.io/name: knnd
app.kubernetes.io/instance: {{ .root.Release.Name }}
app.kubernetes.io/component: {{ .role }}
{{- end }}
